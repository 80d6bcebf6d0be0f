"""The interface that every back end of the fast path implements."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import torch
from torch import Tensor

from lmlt_arch.engine.canvas import Canvas
from lmlt_arch.engine.devices import arithmetic
from lmlt_arch.engine.gpu.graphs import GraphCache
from lmlt_arch.engine.memory import USABLE_SHARE, free_bytes
from lmlt_arch.engine.structure import Unmodified
from lmlt_arch.families.family import scale_of

MAX_GPU_PIXELS = 1 << 21  # of the input that is worked on at once. 1920x1080 fits


class Backend(ABC):
    """One way to run one network at one precision.

    The network is unmodified, in eval mode and unobserved. Its weights may take new values between
    calls, and after any other change the back end is built again. Where the machine lacks something
    that it needs, it raises an error that says what. It should work on at most `max_pixels` of the
    input at once.
    """

    name: str  # for the log
    restates_code = True  # False if it runs the network's own code, and so follows any edit
    compiles = False  # whether its first call waits for a compiler
    probe_shape = (2, 75, 85)  # images, height and width: several cells, and no multiple of 8

    def __init__(self, found: Unmodified, precision: str, max_pixels: int = MAX_GPU_PIXELS) -> None:
        self.found = found
        self.wanted = precision
        self.max_pixels = max_pixels

    @staticmethod
    @abstractmethod
    def covers(found: Unmodified) -> bool:
        """Whether it implements this network on this device. Every call asks, so it is quick."""

    @staticmethod
    def takes(found: Unmodified, images: Tensor | None, first_call: bool, max_pixels: int) -> bool:
        """Whether it suits this input. None stands for a typical one, for the log."""
        return True

    def has_room_for(self, images: Tensor) -> bool:
        """Whether `upscale` can count on it for this input. If not, that may cut it into tiles."""
        pixels = self.found.padded_pixels(images)
        if not self.found.family.keeps_a_feature_map or pixels <= MAX_GPU_PIXELS:
            return True
        return pixels * self.found.options["dim"] * 4 <= USABLE_SHARE * free_bytes(images.device)

    @property
    def precision(self) -> str:
        """The precision that it computes in. It is float32 if the wanted one is not available."""
        return self.wanted if self.found.device.type == "cuda" else "float32"

    @property
    def uses_float16(self) -> bool:
        """Whether values pass through float16, where they may overflow or meet a faulty driver."""
        return self.precision == "float16"

    @abstractmethod
    def run(self, images: Tensor) -> Tensor: ...

    @abstractmethod
    def write_into(self, images: Tensor, canvas: Canvas) -> None:
        """Writes one image's result into the canvas, if it can without holding it as floats."""

    def run_probe(self, images: Tensor) -> Tensor:
        """Runs the small input on which the back end is checked."""
        return self.run(images)

    def describe(self) -> str:
        """Returns its name, device and precision, for the log."""
        return f"{self.name} on {self.found.device}, {in_precision(self.wanted, self.precision)}"


class StripBackend(Backend):
    """Computes the output in horizontal strips. On CUDA, it replays shapes that come again."""

    def __init__(self, found: Unmodified, precision: str, max_pixels: int = MAX_GPU_PIXELS) -> None:
        super().__init__(found, precision, max_pixels)
        self.graphs = GraphCache()

    @abstractmethod
    def strips(self, images: Tensor) -> Iterator[Tensor]:
        """Yields the output in strips from the top. There may be just one."""

    @property
    def autocast_precision(self) -> str:
        return self.precision

    def run(self, images: Tensor) -> Tensor:
        pixels = self.found.padded_pixels(images)
        if self.graphs.takes(images, pixels):
            return self.graphs.run(self._compute, images, pixels)
        return self._compute(images)

    def write_into(self, images: Tensor, canvas: Canvas) -> None:
        if self.graphs.takes(images, self.found.padded_pixels(images)):
            return canvas.write([self.run(images)])
        with torch.no_grad(), arithmetic(images.device, self.autocast_precision):
            canvas.write(self.strips(images))

    def _compute(self, images: Tensor) -> Tensor:
        n, c, h, w = images.shape
        scale = scale_of(self.found.network)
        step = max(self.max_pixels // self.found.padded_pixels(images[:1]), 1)
        shape = (n, c, h * scale, w * scale)
        output = None
        with torch.no_grad(), arithmetic(images.device, self.autocast_precision):
            for first in range(0, n, step):
                top = 0
                for strip in self.strips(images[first : first + step]):
                    if strip.shape == shape:
                        return strip.to(images.dtype).contiguous()
                    output = images.new_empty(shape) if output is None else output
                    output[first : first + step, :, top : top + strip.shape[2]] = strip
                    top += strip.shape[2]
        assert output is not None
        return output


def in_precision(wanted: str, used: str) -> str:
    if wanted == used:
        return f"in {used}"
    return f"in {used} ({wanted} is not available on this path)"
