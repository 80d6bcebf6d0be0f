"""What BasicSR's validation lacks: images of 16 bits, `mean` and `std`, and the self-ensemble."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import numpy as np
from basicsr.metrics import calculate_metric
from basicsr.models import sr_model
from basicsr.utils import imwrite, tensor2img
from torch import Tensor

from lmlt_arch.data.samples import DEPTH_KEY, WHITE_KEY
from lmlt_arch.images.depth import FULL_RANGE
from lmlt_arch.images.raster import Pixels
from lmlt_arch.upscaling.pixels import self_ensemble
from lmlt_arch.weights.input_range import InputRange


class _Loader:
    """Knows the depth of the sample that is being scored."""

    def __init__(self, loader: Any) -> None:
        self.loader, self.dataset, self.deep = loader, loader.dataset, False
        self.white, self.scaling = FULL_RANGE, InputRange.read(loader.dataset.opt)

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        for sample in self.loader:
            self.deep = isinstance(sample, dict) and int(sample.get(DEPTH_KEY, 8)) > 8
            self.white = int(sample.get(WHITE_KEY, FULL_RANGE)) if self.deep else FULL_RANGE
            yield sample

    def tensor2img(self, tensors: list[Tensor]) -> Pixels:
        """Every metric expects 0 to 255, so the further levels are fractions."""
        tensors = [self.scaling.denormalize(tensor) for tensor in tensors]
        if not self.deep:
            return tensor2img(tensors)
        return (tensor2img(tensors, out_type=np.float64) * self.white).round() / (self.white / 255)

    def imwrite(self, image: Pixels, path: str) -> None:
        if self.deep:
            image = (image * (self.white / 255)).round().astype(np.uint16)
        imwrite(image, path)


def _calculate_metric(images: dict[str, Pixels], section: dict[str, Any]) -> Any:
    """Upstream hands `better` to the metric as well."""
    return calculate_metric(images, {k: v for k, v in section.items() if k != "better"})


@contextmanager
def at_their_depth(loader: Any) -> Iterator[Any]:
    """Upstream rounds every result and truth to 8 bits, and never undoes a normalization."""
    watched = _Loader(loader)
    with patch.multiple(
        sr_model,
        tensor2img=watched.tensor2img,
        imwrite=watched.imwrite,
        calculate_metric=_calculate_metric,
    ):
        yield watched


@contextmanager
def ensembled(model: Any) -> Iterator[None]:
    """Around the model's own `test`, which may pad or tile."""
    test = model.test

    def run(images: Tensor) -> Tensor:
        model.lq = images
        test()
        return model.output

    def test_eight_ways() -> None:
        images = model.lq
        model.output, model.lq = self_ensemble(run, images), images

    with patch.object(model, "test", test_eight_ways):
        yield
