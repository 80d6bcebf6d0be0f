"""Enlarging files, with reading and writing overlapping the network."""

import threading
from collections.abc import Generator
from concurrent.futures import Future
from contextlib import ExitStack, closing
from pathlib import Path

import torch
from PIL import Image
from torch import nn

from lmlt_arch.common.errors import UserError
from lmlt_arch.common.files import clear_leftovers, write_atomically
from lmlt_arch.common.pipeline import ahead, background
from lmlt_arch.images.pictures import Picture
from lmlt_arch.images.reading import read_picture
from lmlt_arch.images.writing import encode_picture
from lmlt_arch.upscaling.pixels import upscale_pixels


class _Writer:
    """Once closed, it has no file open and opens none, though it may still be encoding."""

    def __init__(self) -> None:
        self.disk, self.closed = threading.Lock(), False

    def write(self, picture: Picture, path: Path) -> None:
        content = encode_picture(picture, path)
        with self.disk:
            if not self.closed:
                write_atomically(path, content)

    def close(self) -> None:
        with self.disk:
            self.closed = True


def upscale_files(
    model: nn.Module, targets: dict[Path, Path], ensemble: bool, max_pixels: int
) -> Generator[str | None, None, None]:
    """For each file: None once it is written, or why it was not."""
    for folder in {target.parent for target in targets.values()}:
        clear_leftovers(folder)
    with ExitStack() as stack:
        stack.callback(setattr, Image, "MAX_IMAGE_PIXELS", Image.MAX_IMAGE_PIXELS)
        Image.MAX_IMAGE_PIXELS = None  # `max_pixels` is the limit
        readers, writers = (stack.enter_context(background(1)) for _ in range(2))
        writer = stack.enter_context(closing(_Writer()))
        reads = ahead(readers, lambda file: read_picture(file, max_pixels=max_pixels), targets, 1)
        writing = None
        for (file, target), read in zip(targets.items(), reads, strict=True):
            try:
                picture = read.result()
                picture = Picture(upscale_pixels(model, picture.pixels, ensemble), picture.profile)
            except UserError as error:
                yield str(error)
                continue
            except (MemoryError, torch.OutOfMemoryError):
                yield f"There is not enough memory to enlarge {file}."
                continue
            if writing:
                yield _failure(writing)
            writing = writers.submit(writer.write, picture, target)
        if writing:
            yield _failure(writing)


def _failure(writing: Future[None]) -> str | None:
    try:
        writing.result()
    except UserError as error:
        return str(error)
    return None
