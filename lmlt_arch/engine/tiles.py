"""Computes an image in overlapping tiles, and joins them into strips."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from lmlt_arch.common.errors import UserError

# It is told which share of the work its tile begins and ends at.
TileForward = Callable[[Tensor, float, float], Tensor]

TOLERANCE = 0.1 / 255  # between two tiles, where they meet


class TilesDiffer(Exception):
    """Tiles that should be exact disagree where they meet, so their margin is too narrow."""


@dataclass(frozen=True)
class Tiles:
    """Neighbours overlap by two margins, which are dropped, and a band, in which they are blended.

    All sizes are in pixels of the input.
    """

    side: int  # at most
    overlap: int  # a multiple of the period
    margin: int
    period: int  # of the positions at which tiles start
    are_exact: bool

    def spans(self, size: int) -> list[slice]:
        """Cuts one axis into as few tiles as it needs, of about equal length."""
        if size <= self.side:
            return [slice(0, size)]
        periods = math.ceil((size - self.overlap) / self.period)
        count = math.ceil(periods / max((self.side - self.overlap) // self.period, 1))
        step = math.ceil(periods / count) * self.period
        starts = range(0, size - self.overlap, step)
        return [slice(start, min(start + step + self.overlap, size)) for start in starts]

    def strips(self, forward: TileForward, images: Tensor, scale: int) -> Iterator[Tensor]:
        """Yields the output in strips from the top. Each is valid until the next is asked for."""
        batch, channels, height, width = images.shape
        rows = self.spans(height)
        columns = self.spans(width)
        count = len(rows) * len(columns)
        memory = images.new_empty(batch, channels, rows[0].stop * scale, width * scale)

        def tile(row: int, column: int) -> Tensor:
            part = images[:, :, rows[row], columns[column]]
            index = row * len(columns) + column
            copy = part.clone(memory_format=torch.contiguous_format)  # it may be worked on in place
            result = forward(copy, index / count, (index + 1) / count)
            if result.shape != (batch, channels, *(side * scale for side in part.shape[2:])):
                raise UserError(
                    f"This network turns {tuple(part.shape)} into {tuple(result.shape)}, so it "
                    "cannot run in tiles."
                )
            return result

        def strip(row: int) -> Tensor:
            joined = memory[:, :, : (rows[row].stop - rows[row].start) * scale]
            tiles = (tile(row, column) for column in range(len(columns)))
            left = 0
            for part in self._joined(tiles, len(columns), 3, scale):
                joined[..., left : left + part.shape[3]] = part
                left += part.shape[3]
            return joined

        return self._joined(map(strip, range(len(rows))), len(rows), 2, scale)

    def _joined(
        self, pieces: Iterable[Tensor], count: int, axis: int, scale: int
    ) -> Iterator[Tensor]:
        """Turns pieces that overlap along an axis into pieces that touch."""
        margin = self.margin * scale
        band = self.overlap * scale - 2 * margin
        before = None  # the band, as the piece before has it
        for index, piece in enumerate(pieces):
            start = 0
            end = piece.shape[axis]
            if before is not None:
                start = margin
                self._blend(before, piece.narrow(axis, start, band), axis)
            if index < count - 1:
                end -= margin + band
                before = piece.narrow(axis, end, band).clone()
            yield piece.narrow(axis, start, end - start)

    def _blend(self, before: Tensor, after: Tensor, axis: int) -> None:
        """Fades from `before` to `after`, in the memory of `after`."""
        if self.are_exact and (after - before).abs_().max() > TOLERANCE:
            raise TilesDiffer
        length = after.shape[axis]
        share_of_before = torch.arange(length - 0.5, 0, -1).div(length).to(after)
        after.lerp_(before, share_of_before[:, None] if axis == 2 else share_of_before)
