"""Lays out LMLT's weights and buffers for `lmlt_kernels.py`, and launches the kernels."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn
from triton import cdiv, next_power_of_2

from lmlt_arch.archs.lmlt_arch import CELL, LMLT, WINDOW
from lmlt_arch.engine.gpu import lmlt_kernels as kernels
from lmlt_arch.engine.gpu.packing import (
    Layer,
    Packed,
    Packer,
    Parts,
    Reader,
    operand_parts,
    padded,
    pixel_parts,
)

_ATTENTION = ("q", "k", "v", "lepe", "proj")


@dataclass
class _Strip:
    """The buffers that lmlt_kernels.py describes, for `down` rows of cells from row `top`."""

    top: int
    down: int
    stream: Tensor
    levels: tuple[Tensor, ...]
    frame: Tensor  # with its parts along the first axis


class Fused:
    """Gives the output in strips. An input of more than `max_pixels` takes several."""

    def __init__(self, network: LMLT, dtype: torch.dtype, max_pixels: int) -> None:
        blocks: list[nn.Module] = list(network.feats)
        self.max_pixels = max_pixels
        self.block_parts = operand_parts(dtype)
        self.end_parts = pixel_parts(dtype)
        self.dim, self.colours = network.to_feat.weight.shape[:2]
        self.scale = network.scale

        self.stride = _multiple(self.dim, 8)
        self.wide = max(_tile(self.dim), 32)
        self.head = _tile(self.dim // 4)
        self.sizes = {"DIM": self.dim, "STRIDE": self.stride, "WIDE": self.wide, "HEAD": self.head}
        self.warps = 8 if self.wide > 64 else 4
        hidden = cast(nn.Conv2d, blocks[0].get_submodule("ccm.ccm.0")).out_channels
        chunk = min(_tile(hidden), 128 if dtype != torch.float32 and self.wide <= 64 else 64)
        self.ccm = {"HIDDEN": _multiple(hidden, chunk), "CHUNK": chunk}
        self.ccm |= {"PIXELS": 128, "DEPTH": 32}
        self.outputs = self.colours * self.scale**2
        self.to_image = {"CHUNK": min(_tile(self.outputs), 64), "PIXELS": 128, "DEPTH": 32}

        self.pack_blocks = Packer(blocks, self._block_layout, self.block_parts)
        self.pack_ends = Packer([network], self._ends_layout, self.end_parts)

    def _block_layout(self, read: Reader) -> dict[str, Layer]:
        wide = self.wide
        head = self.head
        c = self.dim // 4
        layers = {name: padded(read(name), wide) for name in ("norm1", "norm2")}
        for level in range(4):
            weight, bias = read(f"lhsb.mfr.{level}.qkv")
            for name, *third in zip("qkv", weight.split(c), bias.split(c), strict=True):
                layers[f"{name}{level}"] = padded((third[0], third[1]), head, head)
            weight, bias = padded(read(f"lhsb.mfr.{level}.get_v"), head, 1, 3, 3)
            layers[f"lepe{level}"] = weight.flatten(1).T.flatten(), bias
            layers[f"proj{level}"] = padded(read(f"lhsb.mfr.{level}.proj"), head, head)
        weight, bias = read("lhsb.aggr")  # its inputs are the levels from 3 down to 0
        layers["aggr"] = padded((weight.view(-1, 4, c).flip(1), bias), wide, 4, head)
        layers["expand"] = self._by_tap(read("ccm.ccm.0"), self.ccm["HIDDEN"], self.ccm["DEPTH"])
        layers["reduce"] = padded(read("ccm.ccm.2"), wide, self.ccm["HIDDEN"], 1, 1)
        return layers

    def _ends_layout(self, read: Reader) -> dict[str, Layer]:
        weight, bias = read("to_feat")
        outputs = _multiple(self.outputs, self.to_image["CHUNK"])
        return {
            "to_feat": padded((weight.flatten(1), bias), self.wide, 32),
            "to_img": self._by_tap(read("to_img.0"), outputs, self.to_image["DEPTH"]),
        }

    def _by_tap(self, layer: Layer, outputs: int, depth: int) -> Layer:
        """Turns a 3x3 convolution into a matrix whose inputs are each tap's channels in turn."""
        weight, bias = padded(layer, outputs, self.stride, 3, 3)
        weight = weight.permute(0, 2, 3, 1).flatten(1)
        return padded((weight, bias), outputs, _multiple(9 * self.stride, depth))

    def __call__(self, images: Tensor) -> Iterator[Tensor]:
        """The blocks trail one another down the image, so memory does not grow with its height."""
        images = images.contiguous()
        blocks = self.pack_blocks()
        (ends,) = self.pack_ends()
        n, _, h, w = images.shape
        rows = cdiv(h, CELL)
        row_pixels = n * cdiv(w, CELL) * CELL**2
        step = rows
        if rows * row_pixels > self.max_pixels:  # each block then holds a strip
            step = max(self.max_pixels // row_pixels // (len(blocks) + 2), 1)
        strips: Iterator[_Strip] = (
            self._start(images, row * CELL, min(step, rows - row), ends, blocks[0])
            for row in range(0, rows, step)
        )
        # After the last block nothing reads the pooled levels, so any norm will do.
        for block, following in zip(blocks, [*blocks[1:], blocks[0]], strict=True):
            strips = self._block(strips, block, following, h, w)
        framed = (self._add_shallow(images, strip, ends, blocks[0]) for strip in strips)
        return (self._to_image(strip, ends, h, w) for strip in _with_neighbours(framed))

    def _start(self, images: Tensor, top: int, down: int, ends: Packed, first: Packed) -> _Strip:
        n = len(images)
        width = _multiple(images.shape[3], CELL)
        pixels = n * down * CELL * width
        stream = images.new_empty(pixels, self.stride)
        levels = tuple(images.new_empty(pixels // 4**level, self.head) for level in (1, 2, 3))
        strip = _Strip(top, down, stream, levels, self._frame(images, down, self.block_parts))
        self._embed(images, strip, ends, first, last=False)
        return strip

    def _frame(self, images: Tensor, down: int, parts: Parts) -> Tensor:
        count, dtype = parts
        width = _multiple(images.shape[3], CELL)
        shape = (count, len(images), down * CELL + 2, width, self.stride)
        return images.new_empty(shape, dtype=dtype)

    def _add_shallow(self, images: Tensor, strip: _Strip, ends: Packed, first: Packed) -> _Strip:
        del strip.frame  # half precision has too few digits for the pixels
        strip.frame = self._frame(images, strip.down, self.end_parts)
        self._embed(images, strip, ends, first, last=True)
        del strip.stream, strip.levels
        return strip

    def _embed(
        self, images: Tensor, strip: _Strip, ends: Packed, first: Packed, last: bool
    ) -> None:
        kernels.embed[(len(strip.stream) // WINDOW**2,)](
            images,
            strip.stream,
            levels=strip.levels,
            frame=strip.frame.unbind(),
            to_feat=ends["to_feat"],
            norm1=first["norm1"],
            height=images.shape[2],
            width=images.shape[3],
            top=strip.top,
            down=strip.down,
            **self.sizes,
            COLOURS=self.colours,
            LAST=last,
            num_warps=self.warps,
        )

    def _block(
        self, strips: Iterator[_Strip], block: Packed, following: Packed, h: int, w: int
    ) -> Iterator[_Strip]:
        for strip in _with_neighbours(self._lhsb(strip, block, w) for strip in strips):
            kernels.ccm[(len(strip.stream) // self.ccm["PIXELS"],)](
                strip.stream,
                levels=strip.levels,
                frame=strip.frame.unbind(),
                expand=block["expand"],
                reduce=block["reduce"],
                next_norm1=following["norm1"],
                height=h,
                width=w,
                top=strip.top,
                down=strip.down,
                **self.sizes,
                **self.ccm,
                num_warps=8,
                num_stages=3,
            )
            yield strip

    def _lhsb(self, strip: _Strip, block: Packed, w: int) -> _Strip:
        attention = [tuple(block[f"{name}{level}"] for name in _ATTENTION) for level in range(4)]
        for level in (3, 2, 1):
            own = strip.levels[level - 1]
            below = strip.levels[min(level, 2)]
            kernels.attend_level[(len(own) // WINDOW**2,)](
                own, below, int(level < 3), attention[level], DIM=self.dim, HEAD=self.head
            )
        kernels.merge[(len(strip.stream) // WINDOW**2,)](
            strip.stream,
            levels=strip.levels,
            frame=strip.frame.unbind(),
            norm1=block["norm1"],
            attention=attention[0],
            aggr=block["aggr"],
            norm2=block["norm2"],
            width=w,
            down=strip.down,
            **self.sizes,
            num_stages=1,
        )
        return strip

    def _to_image(self, strip: _Strip, ends: Packed, h: int, w: int) -> Tensor:
        _, n, _, width, _ = strip.frame.shape
        rows = min(h - strip.top, strip.down * CELL)
        shape = (n, self.colours, rows * self.scale, w * self.scale)
        output = strip.frame.new_empty(shape, dtype=torch.float32)
        tiles = n * strip.down * CELL * width // self.to_image["PIXELS"]
        kernels.to_image[(tiles, cdiv(self.outputs, self.to_image["CHUNK"]))](
            strip.frame.unbind(),
            output=output,
            to_img=ends["to_img"],
            height=h,
            width=w,
            top=strip.top,
            down=strip.down,
            **self.to_image,
            COLOURS=self.colours,
            SCALE=self.scale,
            STRIDE=self.stride,
            num_warps=8,
            num_stages=3,
        )
        return output


def _with_neighbours(strips: Iterator[_Strip]) -> Iterator[_Strip]:
    """Yields each strip once its frame has the adjoining rows of the strips above and below."""
    strip = next(strips)
    for below in strips:
        strip.frame[:, :, -1] = below.frame[:, :, 1]
        below.frame[:, :, 0] = strip.frame[:, :, -2]
        yield strip
        strip = below
    yield strip


def _multiple(size: int, of: int) -> int:
    return cdiv(size, of) * of


def _tile(channels: int) -> int:
    """Returns a tile's width: a power of two, and no less than a matrix instruction takes."""
    return max(next_power_of_2(channels), 16)
