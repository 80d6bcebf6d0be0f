"""Validation and testing. To BasicSR's, it adds the fast path, 16 bits and net_g_best.pth."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from basicsr.models import sr_model as upstream
from basicsr.utils import get_root_logger, imwrite, tensor2img
from torch import Tensor, nn
from torch.nn import functional as F
from tqdm import tqdm

from lmlt_arch.common.errors import UserError, cause_of
from lmlt_arch.common.memory import is_out_of_gpu_or_host_memory
from lmlt_arch.config.components import metric_function
from lmlt_arch.config.run_config import RunConfig
from lmlt_arch.config.schema import KNOWN_MODELS
from lmlt_arch.data.base_dataset import DEPTH_KEY, WHITE_KEY
from lmlt_arch.data.layout import BENCHMARKS
from lmlt_arch.engine.devices import in_eval_mode, is_finite
from lmlt_arch.engine.fast_path import FastPath
from lmlt_arch.engine.geometry import mirror_to_multiple
from lmlt_arch.engine.tiling import Tiler, measurements_of
from lmlt_arch.families import family_of, family_of_class
from lmlt_arch.images.depth import FULL_RANGE
from lmlt_arch.images.raster import Pixels
from lmlt_arch.metrics.known import check_size
from lmlt_arch.models.base_model import BaseModel
from lmlt_arch.upscaling.pixels import self_ensemble
from lmlt_arch.weights.input_range import InputRange
from lmlt_arch.weights.run_records import best_record

SHOWN_IMAGES = 3  # of each validation set, in TensorBoard
SHOWN_SIDE = 256  # of their crops
START = "start"  # beside a best score: that of the starting weights


class ValidatingModel(upstream.SRModel, BaseModel):
    net_g: nn.Module
    lq: Tensor
    output: Tensor

    def attach(self, config: RunConfig) -> None:
        super().attach(config)
        self.latest_scores: dict[str, dict[str, float]] = {}  # by data set and metric
        self._validated_at: dict[str, Any] = {}
        metrics = config.options.val.metrics
        self._metrics = {name: metric_function(m, config.device) for name, m in metrics.items()}
        self._used_tiles = False  # for the set that is being scored
        if config.geometry and config.options.model_type in KNOWN_MODELS:  # it takes only `lq`
            self.test = partial(self._test_within_memory, self.test)  # type: ignore[method-assign]
        if config.options.val.self_ensemble:  # around a subclass's, which may pad or tile
            self.test = partial(self._test_as_ensemble, self.test)  # type: ignore[method-assign]

    @property
    def scored_key(self) -> str:
        """The checkpoint's key for the weights that are scored."""
        if not self.run_config.is_train:
            return self.loaded_key
        return "params_ema" if hasattr(self, "net_g_ema") else "params"

    def nondist_validation(
        self, dataloader: Any, current_iter: Any, tb_logger: Any, save_img: bool
    ) -> None:
        """Upstream's rounds every image to 8 bits, and does not undo `mean` and `std`."""
        name = dataloader.dataset.opt["name"]
        val = self.run_config.options.val
        if self._validated_at.get(name) == current_iter:  # the last iteration is asked for twice
            return
        # A test on a benchmark would spend half of its time on a figure that papers already print.
        is_wanted = self.saves_files and (self.run_config.is_train or name not in BENCHMARKS)
        with_baseline = is_wanted and name not in self._validated_at
        self._validated_at[name] = current_iter
        scaling = InputRange.read(dataloader.dataset.opt)
        scores = []
        baseline = []
        # Only the first rank validates, and a network under DDP would wait for the others.
        wrapped = self.net_g
        self.net_g = self.get_bare_model(self.net_g)
        with self._fast_path() as path:
            self._log_scoring(name, path)
            for index, sample in enumerate(tqdm(dataloader, unit="image", disable=not val.pbar)):
                self.feed_data(sample)
                self.test()
                visuals = self.get_current_visuals()
                file = sample.get("lq_path", [name])[0]
                if not is_finite(visuals["result"]):  # rounding would turn it into a score
                    raise UserError(f"The network's result for {file} is not finite.")
                tensors = [
                    scaling.denormalize(visuals[k]) for k in ("result", "gt") if k in visuals
                ]
                is_deep = int(sample.get(DEPTH_KEY, 8)) > 8
                white = int(sample.get(WHITE_KEY, FULL_RANGE)) if is_deep else None
                images = [_for_metrics(tensor, white) for tensor in tensors]
                scores.append(self._score(images, file))
                plain = _bicubic(visuals) if with_baseline else None
                if plain is not None:
                    upscaled = _for_metrics(scaling.denormalize(plain), white)
                    baseline.append(self._score([upscaled, *images[1:]], file))
                if save_img:
                    stem = _relative_stem(Path(file), dataloader.dataset.opt)
                    self._save_image(images[0], white, name, stem, current_iter)
                if tb_logger and index < SHOWN_IMAGES:
                    tb_logger.add_image(f"samples/{name}/{index}", _crops(tensors), current_iter)
        self.net_g = wrapped
        del self.lq, self.output
        torch.cuda.empty_cache()
        if self._used_tiles:
            get_root_logger().info(
                f"Images of {name} that do not fit into memory were computed in exact tiles."
            )
            self._used_tiles = False
        if val.metrics:
            self._log_baseline(name, baseline)
            self.metric_results = _means(scores)
            self._initialize_best_metric_results(name)
            for key, score in self.metric_results.items():
                self._update_best_metric_result(name, key, score, current_iter)
            self._log_validation_metric_values(current_iter, name, tb_logger)

    def _score(self, images: list[Pixels], file: str) -> dict[str, float]:
        """`images` are the result and, if there is one, the ground truth."""
        for name, metric in self.run_config.options.val.metrics.items():
            check_size(name, metric.for_basicsr(), images[0].shape, file)
        arguments = dict(zip(("img", "img2"), images, strict=False))
        scores = {}
        for name, function in self._metrics.items():
            try:
                scores[name] = float(function(**arguments))
            except Exception as error:
                if is_out_of_gpu_or_host_memory(error):
                    raise
                cause = str(error) if isinstance(error, UserError) else cause_of(error)
                raise UserError(f"val.metrics.{name} failed on {file}: {cause}") from None
            if math.isnan(scores[name]):
                get_root_logger().warning(f"val.metrics.{name} is NaN for {file}.")
        return scores

    def _log_baseline(self, name: str, scores: list[dict[str, float]]) -> None:
        if scores:
            what = "bicubic upscaling" if self.run_config.options.scale > 1 else "the input itself"
            listed = ", ".join(f"{key} {score:.4f}" for key, score in _means(scores).items())
            get_root_logger().info(f"On {name}, {what} scores {listed}.")

    def test(self) -> None:
        """Computes `self.output` for `self.lq`."""
        lq = self.lq
        geometry = self.run_config.geometry
        with self._fast_path() as path:
            if path:
                with in_eval_mode(path.network), torch.no_grad():
                    self.output = path.network(lq)
            elif geometry and geometry.multiple > 1:  # as for RRDBNet at x2
                self.lq = mirror_to_multiple(lq, geometry.multiple)
                super().test()
                height, width = (side * geometry.scale for side in lq.shape[-2:])
                self.lq = lq
                self.output = self.output[..., :height, :width]
            else:
                super().test()

    def _test_within_memory(self, test: Callable[[], None]) -> None:
        """Cuts an image that does not fit into exact tiles. Blended ones would change its score."""
        lq = self.lq
        network = self._scored_network
        if family_of_class(type(network)):
            return test()
        forward = partial(self._output_for, test)
        tiler = Tiler(network, forward, measurements_of(network, lq.device), is_for_scores=True)
        self.output = tiler.run(lq)
        self.lq = lq
        self._used_tiles |= tiler.tiles is not None

    def _test_as_ensemble(self, test: Callable[[], None]) -> None:
        lq = self.lq
        self.output = self_ensemble(partial(self._output_for, test), lq)
        self.lq = lq

    def _output_for(self, test: Callable[[], None], images: Tensor) -> Tensor:
        self.lq = images
        test()
        return self.output

    @property
    def _scored_network(self) -> nn.Module:
        return getattr(self, "net_g_ema", self.get_bare_model(self.net_g))

    @contextmanager
    def _fast_path(self) -> Iterator[FastPath | None]:
        """Puts the scored network on the fast path, or yields None if it is not one of ours.

        Leaving the outermost of these frees the CUDA graphs, whose memory training needs.
        """
        scored = self._scored_network
        if not family_of(scored):
            yield None
        elif isinstance(scored.forward, FastPath):
            yield scored.forward
        else:
            path = FastPath(scored, self.run_config.options.val.precision)
            with path.installed():
                yield path

    def _log_scoring(self, name: str, path: FastPath | None) -> None:
        line = f"Scoring [{self.scored_key}] on {name}"
        if path:
            with in_eval_mode(path.network):
                line += f" with {path.describe()}"
        if self.run_config.options.val.self_ensemble:
            line += ", as a self-ensemble"
        get_root_logger().info(f"{line}.")

    def _save_image(
        self, image: Pixels, white: int | None, dataset: str, stem: Path, current_iter: Any
    ) -> None:
        """Saves a result under the name that BasicSR gives it."""
        options = self.run_config.options
        name = f"{dataset}/{stem}_{options.val.suffix or options.name}.png"
        name = f"{stem}/{stem.name}_{current_iter}.png" if self.run_config.is_train else name
        image = (image * (white / 255)).round().astype(np.uint16) if white else image
        imwrite(image, str(self.run_config.folder / "visualization" / name))

    def _update_best_metric_result(
        self, dataset_name: str, metric: str, val: Any, current_iter: Any
    ) -> None:
        """Also saves net_g_best.pth."""
        score = float(val)  # NumPy would be pickled
        first = self.run_config.options.best_criterion
        super()._update_best_metric_result(dataset_name, metric, score, current_iter)
        self.latest_scores.setdefault(dataset_name, {})[metric] = score
        if self.run_config.is_train and current_iter == 0:
            self.best_metric_results[dataset_name][metric][START] = score
        if not (self.run_config.is_train and self.saves_files and (dataset_name, metric) == first):
            return
        self.validation_scores[current_iter] = score
        better = self.best_metric_results[dataset_name][metric]["better"]
        # Before it was resumed, the run may have got further than its state, and done better.
        kept = best_record(self.run_config.folder / "models" / "net_g_best.pth")
        sign = 1 if better == "higher" else -1
        if not (math.isnan(score) or (kept and sign * kept["val"] > sign * score)):
            ema = {"params_ema": self.net_g_ema} if hasattr(self, "net_g_ema") else {}
            best = {"dataset": dataset_name, "metric": metric, "better": better}
            best |= {"val": score, "iter": current_iter}
            record = self._checkpoint_record("best") | {"best": best}
            self._save_checkpoint("net_g_best", {"params": self.net_g} | ema, record)


def _means(scores: list[dict[str, float]]) -> dict[str, float]:
    return {name: sum(each[name] for each in scores) / len(scores) for name in scores[0]}


def _bicubic(visuals: dict[str, Tensor]) -> Tensor | None:
    """Returns the input at the size of the result, or None if it is no image like the result."""
    lq = visuals.get("lq")
    result = visuals["result"]
    if lq is None or lq.shape[:-2] != result.shape[:-2] or lq.ndim != 4:
        return None
    # With `antialias`, torch takes the cubic filter of MATLAB and the papers.
    return F.interpolate(lq.float(), result.shape[-2:], mode="bicubic", antialias=True)


def _relative_stem(file: Path, section: dict[str, Any]) -> Path:
    """Keeps the subfolders of a set, in which images may have the same name."""
    root = Path(section.get("dataroot_lq") or section.get("dataroot_gt") or file.parent)
    is_inside = file.is_relative_to(root) and ".." not in file.relative_to(root).parts
    return (file.relative_to(root) if is_inside else Path(file.name)).with_suffix("")


def _for_metrics(image: Tensor, white: int | None) -> Pixels:
    """Metrics expect BGR in 0 to 255. With the `white` of a 16-bit image, there are fractions."""
    if white is None:
        return tensor2img([image])
    return (tensor2img([image], out_type=np.float64) * white).round() / (white / 255)


def _crops(images: list[Tensor]) -> Tensor:
    """Returns the centres of the images, side by side."""
    top, left = (max(side - SHOWN_SIDE, 0) // 2 for side in images[0].shape[-2:])
    crops = [image[0, :, top : top + SHOWN_SIDE, left : left + SHOWN_SIDE] for image in images]
    return torch.cat(crops, dim=2).clamp(0, 1)
