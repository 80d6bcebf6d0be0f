"""Runs any network in bounded memory: on the whole image, in exact tiles, or in blended ones.

docs/upscale.md gives the rules under "Large images".
"""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import count
from typing import TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from lmlt_arch.common.memory import is_out_of_gpu_or_host_memory
from lmlt_arch.engine import LOG
from lmlt_arch.engine.backend import MAX_GPU_PIXELS
from lmlt_arch.engine.canvas import Progress
from lmlt_arch.engine.devices import without_tf32
from lmlt_arch.engine.footprint import UNLIMITED, Footprint, after_each_layer, measure_footprint
from lmlt_arch.engine.geometry import geometry_of
from lmlt_arch.engine.reach import MAX_REACH, Forward, Reach, grid_of, measure_reach
from lmlt_arch.engine.tiles import Tiles, TilesDiffer
from lmlt_arch.families import family_of_class

SMALL_PIXELS = 256**2  # up to here, measuring a network would cost about as much as running it
CPU_TILE_PIXELS = 512**2
MIN_TILE_PIXELS = 64**2
EXACT_BAND = 8  # in which exact tiles are compared
BLENDED_OVERLAP = 128

Result = TypeVar("Result")


@dataclass
class Measurements:
    """What has been measured of one network on one device. Each is measured when it is needed."""

    footprint: Footprint | None = None
    reach: Reach | None = None
    reach_is_measured: bool = False
    max_pixels: int = UNLIMITED  # of one call, since memory has run out
    blended_sizes: set[torch.Size] = field(default_factory=set)  # of which the user has been told


_measurements: WeakKeyDictionary[nn.Module, dict[torch.device, Measurements]] = WeakKeyDictionary()


def measurements_of(network: nn.Module, device: torch.device) -> Measurements:
    return _measurements.setdefault(network, {}).setdefault(device, Measurements())


@dataclass
class Tiler:
    network: nn.Module
    forward: Forward  # which runs that network
    measurements: Measurements
    progress: Progress | None = None
    is_for_scores: bool = False  # it then cuts only an image that does not fit, and never blends
    tiles: Tiles | None = None  # of the last image, or None if that ran whole

    def run(self, images: Tensor) -> Tensor:
        """Returns the whole output."""

        def collect(strips: Iterable[Tensor], scale: int) -> Tensor:
            batch, channels, height, width = images.shape
            output = images.new_empty(batch, channels, height * scale, width * scale)
            top = 0
            for strip in strips:
                output[:, :, top : top + strip.shape[2]] = strip
                top += strip.shape[2]
            return output

        return self.attempt(images, lambda output: output, collect)

    @torch.no_grad()
    def attempt(
        self,
        images: Tensor,
        take_whole: Callable[[Tensor], Result],
        take_strips: Callable[[Iterator[Tensor], int], Result],
    ) -> Result:
        """Hands on the whole output, or else its strips and their scale.

        It starts again with a wider overlap if exact tiles disagree, and with smaller tiles if
        memory runs out.
        """
        measurements = self.measurements
        usual_limit = measurements.max_pixels
        while True:
            tiles = self.tiles = self._choose(images)
            try:
                if tiles is None:
                    return take_whole(self._forward(images.clone(), 0, 1))
                if not tiles.are_exact:
                    self._warn_of_blending(images)
                scale = self._footprint(images).scale
                with without_tf32():  # whose rounding would pass for a seam
                    return take_strips(tiles.strips(self._forward, images, scale), scale)
            except TilesDiffer:
                assert tiles is not None
                wider = Reach(2 * tiles.margin, tiles.period)
                measurements.reach = wider if tiles.margin < MAX_REACH else None
            except Exception as error:
                if not is_out_of_gpu_or_host_memory(error):
                    raise
                tried = len(images) * tiles.side**2 if tiles else images[:, 0].numel()
                measurements.max_pixels = min(measurements.max_pixels, tried) // 2
                if measurements.max_pixels < MIN_TILE_PIXELS or self._choose(images) == tiles:
                    measurements.max_pixels = usual_limit  # one image should not slow the rest
                    raise

    def _choose(self, images: Tensor) -> Tiles | None:
        """Returns the tiles for these images, or None to run them whole."""
        batch, _, height, width = images.shape
        pixels = height * width
        if batch * pixels <= min(SMALL_PIXELS, self.measurements.max_pixels):
            return None
        fitting = min(self._footprint(images).fitting_pixels, self.measurements.max_pixels)
        fitting = max(fitting // batch, MIN_TILE_PIXELS)
        usual = CPU_TILE_PIXELS if images.is_cpu else MAX_GPU_PIXELS
        if pixels <= (fitting if self.is_for_scores else min(usual, fitting)):
            return None
        reach = self._reach(images)
        if reach:
            # A real image may carry a change further than the test image did.
            overlap = _round_up(2.5 * reach.pixels + EXACT_BAND, reach.period)
            side = math.isqrt(min(max(usual, (3 * overlap) ** 2), fitting))
            if side >= 2 * overlap and pixels > side**2:
                margin = (overlap - EXACT_BAND) // 2
                return Tiles(side, overlap, margin, reach.period, are_exact=True)
        if pixels <= fitting or self.is_for_scores:
            return None
        side = math.isqrt(min(fitting, MAX_GPU_PIXELS))
        period = min(math.lcm(grid_of(self.network), 64), side // 4)
        overlap = _round_up(min(BLENDED_OVERLAP, side // 4), period)
        return Tiles(side, overlap, overlap // 4, period, are_exact=False)

    def _footprint(self, like: Tensor) -> Footprint:
        if self.measurements.footprint is None:
            footprint = Footprint(UNLIMITED, layer_calls=0, scale=geometry_of(self.network).scale)
            with _probing(like):
                footprint = measure_footprint(self.network, self.forward, like)
            self.measurements.footprint = footprint
        return self.measurements.footprint

    def _reach(self, like: Tensor) -> Reach | None:
        if not self.measurements.reach_is_measured:
            with _probing(like):
                self.measurements.reach = measure_reach(self.forward, grid_of(self.network), like)
            self.measurements.reach_is_measured = True
        return self.measurements.reach

    def _forward(self, images: Tensor, start: float, end: float) -> Tensor:
        """Runs the network, and moves the progress from `start` to `end`."""
        progress = self.progress
        if progress is None:
            return self.forward(images)
        progress(start)
        layers = self.measurements.footprint.layer_calls if self.measurements.footprint else 0
        # A GPU is not waited for, and a hook would take one of our networks off its fast path.
        if not layers or not images.is_cpu or family_of_class(type(self.network)):
            return self.forward(images)
        done = count(1)

        def report() -> None:
            progress(start + (end - start) * min(next(done) / layers, 1))

        with after_each_layer(self.network, report):
            return self.forward(images)

    def _warn_of_blending(self, images: Tensor) -> None:
        height, width = images.shape[2:]
        if images.shape[2:] not in self.measurements.blended_sizes:
            self.measurements.blended_sizes.add(images.shape[2:])
            LOG.warning(
                f"An image of {width}x{height} does not fit into the memory of {images.device}, "
                "and this network's receptive field is too large for exact tiles. Overlapping "
                "tiles are blended, so the result differs somewhat from that of the whole image."
            )


@contextmanager
def _probing(like: Tensor) -> Iterator[None]:
    """Ignores a failure on a test image, whose size a network may refuse."""
    gpus = [like.device] if like.is_cuda else []
    with suppress(Exception), torch.random.fork_rng(devices=gpus), without_tf32():
        yield


def _round_up(size: float, multiple: int) -> int:
    return math.ceil(size / multiple) * multiple
