"""Compares what a runtime makes of an exported file with what PyTorch makes of the network."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lmlt_arch.common.errors import UserError, cause_of
from lmlt_arch.engine.geometry import geometry_of
from lmlt_arch.engine.probe import probe_images

Shape = tuple[int, int, int]  # N, H and W

TOLERANCE = {"float32": 1e-4, "float16": 1e-2}
TRACED_SIZE = (139, 203)
CHECKED_SHAPES = ((1, 1, 1), (1, 7, 15), (3, 45, 75), (1, 64, 128), (1, 150, 23))
SINGLE_IMAGES = tuple((1, h, w) for _, h, w in CHECKED_SHAPES)


class Export(NamedTuple):
    files: dict[str, bytes]  # by suffix
    report: str


class Mismatch(UserError):
    pass


def check(
    network: nn.Module,
    runtime: str,
    run: Callable[[Tensor], Tensor],
    shapes: Sequence[Shape],
    precision: str = "float32",
) -> str:
    """Returns how closely the runtime agrees, or raises Mismatch."""
    gaps = []
    for n, h, w in shapes:
        images = probe_images(geometry_of(network).channels, n, h, w)
        try:
            ours = network(images.clone())
        except RuntimeError:
            if min(h, w) < 8 and len(shapes) > 1:  # many networks cannot pad so small an image
                continue
            raise
        theirs = run(images)
        gap = float((theirs - ours).abs().max()) if theirs.shape == ours.shape else float("inf")
        if not gap <= TOLERANCE[precision]:
            raise Mismatch(
                f"{runtime} differs by {gap:.2g} at {w}x{h}, past {TOLERANCE[precision]:.2g}. "
                "Nothing was written."
            )
        gaps.append(gap)
    sizes = f"{len(gaps)} sizes" if len(shapes) > 1 else "that size"
    return f"{runtime} agrees within {max(gaps):.1e} at {sizes}"


@contextmanager
def as_mismatch(advice: str) -> Iterator[None]:
    """The errors of exporters and runtimes share no base class."""
    try:
        yield
    except (UserError, OSError):
        raise
    except Exception as error:
        raise Mismatch(
            f"The export failed with torch {torch.__version__}: {cause_of(error)}\n"
            f"Nothing was written. {advice}"
        ) from None
