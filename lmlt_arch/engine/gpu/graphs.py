"""Replays the launches for an input shape as one CUDA graph, from the second time that it comes."""

import functools
import gc
import threading
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from lmlt_arch.common.errors import first_line
from lmlt_arch.engine import LOG

# A graph keeps the memory of its call. These limits hold for all the graphs of a cache together.
MAX_SHAPES = 4
MAX_PIXELS = 1 << 19

Function = Callable[[Tensor], Tensor]
_lock = threading.Lock()  # a process can capture only one graph at a time


class Graph:
    """A captured call of a function, with buffers of its own for the input and the output."""

    def __init__(self, function: Function, images: Tensor) -> None:
        self.input = images.clone()
        self.graph = torch.cuda.CUDAGraph()
        self.finished = torch.cuda.Event()
        caller = torch.cuda.current_stream()
        stream = _capture_stream(images.device)
        stream.wait_stream(caller)
        collecting = gc.isenabled()
        gc.disable()  # destroying an old graph would abort the capture
        try:
            # A failed capture leaves its stream current, and this context undoes that.
            with torch.cuda.stream(stream):
                function(self.input)  # cuBLAS and cuDNN set up each stream outside a capture
                with torch.cuda.graph(self.graph, stream=stream, capture_error_mode="thread_local"):
                    self.output = function(self.input)
        finally:
            caller.wait_stream(stream)
            if collecting:
                gc.enable()

    def __call__(self, images: Tensor) -> Tensor:
        self.finished.wait()  # the last caller may have used another stream
        self.input.copy_(images)
        self.graph.replay()
        output = self.output.clone()
        self.finished.record()
        return output


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One for each GPU, since cuBLAS keeps a workspace for every stream that it meets."""
    return torch.cuda.Stream(device)


@dataclass
class _Shape:
    pixels: int
    graph: Graph | None = None


class GraphCache:
    """The graphs of one function, for the shapes that it met last."""

    def __init__(self) -> None:
        self.shapes: OrderedDict[torch.Size, _Shape] = OrderedDict()
        self.failed = False

    def takes(self, images: Tensor, pixels: int) -> bool:
        """A larger input keeps the GPU busy for longer than the host takes to launch its work."""
        return captures_on(images.device) and pixels <= MAX_PIXELS and not self.failed

    def run(self, function: Function, images: Tensor, pixels: int) -> Tensor:
        with _lock, torch.cuda.device_of(images):
            shape = self.shapes.get(images.shape)
            if shape:
                self.shapes.move_to_end(images.shape)
                if shape.graph:
                    with torch.no_grad():
                        return shape.graph(images)
                return self._capture(shape, function, images)
            self.shapes[images.shape] = _Shape(pixels)
            while self._over_limits():
                self.shapes.popitem(last=False)
        return function(images)

    def _over_limits(self) -> bool:
        pixels = sum(shape.pixels for shape in self.shapes.values())
        return len(self.shapes) > MAX_SHAPES or pixels > MAX_PIXELS

    def _capture(self, shape: _Shape, function: Function, images: Tensor) -> Tensor:
        """Keeps the graph only if its replay gives what the function does."""
        output = function(images)
        try:
            # Buffers that were made in inference mode could not be written outside it.
            with torch.inference_mode(False), torch.no_grad():
                graph = Graph(function, images)
                if not torch.allclose(graph(images), output, 0, 0.01, equal_nan=True):
                    raise RuntimeError("its replay gave another result")
            shape.graph = graph
        except RuntimeError as error:  # which includes running out of memory
            LOG.warning(f"Not using CUDA graphs on {images.device}: {first_line(error)}")
            self.failed = True
            self.shapes.clear()
        return output


def captures_on(device: torch.device) -> bool:
    return device.type == "cuda"
