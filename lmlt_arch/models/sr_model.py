"""The training step and the validation that stand in for BasicSR's `SRModel`."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, cast
from unittest.mock import patch

import torch
from basicsr.losses import build_loss
from basicsr.models.sr_model import SRModel
from basicsr.utils import get_root_logger
from torch import Tensor, nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from lmlt_arch.common.errors import UserError
from lmlt_arch.config.option_file import Options
from lmlt_arch.data.samples import CLEAN_KEY
from lmlt_arch.engine.devices import PRECISIONS
from lmlt_arch.engine.fast_path import FastPath
from lmlt_arch.engine.geometry import mirror_to_multiple
from lmlt_arch.engine.gpu.attention import TritonAttention
from lmlt_arch.engine.modes import in_eval_mode
from lmlt_arch.engine.training import ready_for_training
from lmlt_arch.families import family_of
from lmlt_arch.models.base_model import SafeModel, save_file
from lmlt_arch.models.criteria import build_listed, build_teachers
from lmlt_arch.models.objective import Compiled, Criteria, Losses, objective
from lmlt_arch.models.validation import at_their_depth, ensembled
from lmlt_arch.training.resume import OWN_KEY
from lmlt_arch.weights.checkpoints import read_file
from lmlt_arch.weights.input_range import InputRange

SAMPLES, SAMPLE_SIDE = 3, 256  # what TensorBoard is shown of each validation set


def defines_our_step(kind: type) -> bool:
    return "optimize_parameters" in vars(kind) and kind.__module__.startswith(f"{__package__}.")


class TunedSRModel(SRModel, SafeModel):
    net_g: nn.Module

    def __init__(self, opt: Options) -> None:
        super().__init__(opt)
        owner = next(base for base in type(self).__mro__ if "optimize_parameters" in vars(base))
        ours = defines_our_step(owner)
        if opt["is_train"] and ours and not hasattr(self, "objective"):  # it has its own settings
            self._prepare_step()
        self.scores: dict[str, dict[str, float]] = {}  # the latest, by data set
        self.validated: dict[str, Any] = {}
        self.samples: list[Tensor] = []

    def init_training_settings(self) -> None:
        train = self.opt["train"]
        if train["pixel_opt"] or train["perceptual_opt"]:
            super().init_training_settings()
        else:  # upstream insists on one of its own two
            with (
                patch.dict(train, pixel_opt=True),
                patch("basicsr.models.sr_model.build_loss", lambda _: nn.Identity()),
            ):
                super().init_training_settings()
            self.cri_pix = None
        self._prepare_step()

    def _prepare_step(self) -> None:
        train = self.opt["train"]
        self.cri_fft = build_loss(train["fft_opt"]).to(self.device) if train["fft_opt"] else None
        self._listed_losses = build_listed(train, self.device)
        self._loss_teachers = build_teachers(train, self.device)
        self._input_range = InputRange.read(self.opt["training_record"])
        self.dtype = PRECISIONS[train["precision"]]
        self.scaler = torch.GradScaler(self.device.type, enabled=self.dtype == torch.float16)
        network = self.get_bare_model(self.net_g)
        self.kernel_layers = ready_for_training(network, train["precision"], train["kernel"])
        self.objective: Callable[..., Losses] = objective
        if train["compile"]:
            # A replay would overwrite the gradients that the last part of the batch left.
            parts = train["micro_batch_size"] or isinstance(self.net_g, DataParallel)
            self.objective = Compiled(cuda_graphs=self.device.type == "cuda" and not parts)
        get_root_logger().info(f"The training step runs {self._step_summary()}.")

    def _step_summary(self) -> str:
        train = self.opt["train"]
        summary = f"in {train['precision']}, {'compiled' if train['compile'] else 'not compiled'}"
        if TritonAttention in self.kernel_layers.values():
            return f"{summary}, with the Triton kernel"
        # The compiler traces the layers, and leaves the CPU kernel out.
        if self.kernel_layers and not train["compile"]:
            return f"{summary}, with the CPU kernel"
        return summary

    def feed_data(self, data: dict[str, Any]) -> None:
        self.lq = data["lq"].to(self.device, non_blocking=True)
        if "gt" in data:
            self.gt = data["gt"].to(self.device, non_blocking=True)
        elif hasattr(self, "gt"):  # a training batch's truth is not this image's
            del self.gt
        if CLEAN_KEY in data:
            self._clean_lq = data[CLEAN_KEY].to(self.device, non_blocking=True)

    def step_criteria(self) -> Criteria:
        upstream = (getattr(self, name, None) for name in ("cri_pix", "cri_fft", "cri_perceptual"))
        return Criteria._make((*upstream, self._listed_losses))

    @torch.no_grad()
    def teacher_outputs(self, part: slice) -> dict[str, Tensor]:
        lq = (self._clean_lq if self.opt["train"]["teacher_input"] else self.lq)[part]
        scaling = self._input_range  # teachers work in 0 to 1
        return {
            name: scaling.normalize(teacher(scaling.denormalize(lq)))
            for name, teacher in self._loss_teachers.items()
        }

    def tuned_step_parts(self) -> list[slice]:
        size = self.opt["train"]["micro_batch_size"] or len(self.lq)
        return [slice(start, start + size) for start in range(0, len(self.lq), size)]

    def _synced_if(self, last: bool, network: nn.Module) -> AbstractContextManager[None]:
        """The ranks exchange gradients only in the last backward pass of a step."""
        alone = last or not self.opt["dist"]
        return nullcontext() if alone else cast(DistributedDataParallel, network).no_sync()

    def optimize_parameters(self, current_iter: int) -> None:
        """Nothing in here waits for the GPU."""
        self.took_our_step = True
        self.optimizer_g.zero_grad()
        criteria = self.step_criteria()
        totals: dict[str, Tensor] = {}
        for part in self.tuned_step_parts():
            lq, gt = self.lq[part], self.gt[part]
            with self._synced_if(part.stop >= len(self.lq), self.net_g):
                taught, share = self.teacher_outputs(part), len(lq) / len(self.lq)
                losses = self.objective(self.net_g, criteria, lq, gt, taught, share, self.dtype)
                totals = {name: totals.get(name, 0) + v.detach() for name, v in losses.items()}
                self.scaler.scale(torch.stack(list(losses.values())).sum()).backward()
        self._finish_tuned_step(totals, [self.optimizer_g])

    def _finish_tuned_step(self, losses: Losses, optimizers: list[Any]) -> None:
        self.log_dict = self.reduce_loss_dict(losses)
        for optimizer in optimizers:
            self._update_unless(self.recent_losses.diverged, optimizer)
        self.scaler.update()
        if self.ema_decay > 0:
            self.model_ema(self.ema_decay)

    def _update_unless(self, diverged: Tensor, optimizer: Any) -> None:
        """The device decides, as the host learns of a loss only at the next log line."""
        weights = [p for g in optimizer.param_groups for p in g["params"] if p.grad is not None]
        if self.scaler.is_enabled():  # it skips a step whose gradients are not finite
            for weight in weights[:1]:
                weight.grad.masked_fill_(diverged, torch.nan)
            self._clip(weights, optimizer)
        elif optimizer.defaults.get("fused"):
            self._clip(weights, optimizer)
            optimizer.found_inf = diverged.float()
        else:
            self._clip(weights, optimizer)
            for weight in weights:
                weight.grad.masked_fill_(diverged, 0)
        self.scaler.step(optimizer)

    def _clip(self, weights: list[Tensor], optimizer: Any) -> None:
        if largest := self.opt["train"]["grad_clip"]:
            self.scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(weights, largest)

    def own_state(self) -> dict[str, Any]:
        scaler = {"scaler": self.scaler.state_dict()} if hasattr(self, "scaler") else {}
        return super().own_state() | scaler

    def resume_training(self, resume_state: dict[str, Any]) -> None:
        super().resume_training(resume_state)
        if scaler := resume_state.get(OWN_KEY, {}).get("scaler"):
            self.scaler.load_state_dict(scaler)

    @contextmanager
    def _on_fast_path(self) -> Iterator[nn.Module | None]:
        """Puts the scored network on the fast path and yields it, if it is one of ours.

        Leaving the outermost of these frees the CUDA graphs, whose memory training needs.
        """
        scored = getattr(self, "net_g_ema", self.get_bare_model(self.net_g))
        if not (self.opt["val"] and family_of(scored)):
            yield None
        elif isinstance(scored.forward, FastPath):
            yield scored
        else:
            with FastPath(scored, self.opt["val"]["precision"]).installed():
                yield scored

    def test(self) -> None:
        with self._on_fast_path() as scored:
            if scored is None:
                self._test_padded()
                return
            with in_eval_mode(scored), torch.no_grad():
                self.output = scored(self.lq)

    def _test_padded(self) -> None:
        """Some networks take only sides that are a multiple of a number, as RRDBNet does at x2."""
        lq, scale, multiple = self.lq, self.opt["scale"], self.opt["input_multiple"]
        if multiple == 1:
            return super().test()
        self.lq = mirror_to_multiple(lq, multiple)
        super().test()
        height, width = lq.shape[-2:]
        self.lq, self.output = lq, self.output[..., : height * scale, : width * scale]

    @property
    def scored_key(self) -> str:
        if not self.opt["is_train"]:
            return self.weights_key
        return "params_ema" if hasattr(self, "net_g_ema") else "params"

    def validation(self, *arguments: Any, **settings: Any) -> None:
        with ensembled(self) if self.opt["val"]["self_ensemble"] else nullcontext():
            super().validation(*arguments, **settings)

    def nondist_validation(
        self, dataloader: Any, current_iter: Any, tb_logger: Any, save_img: bool
    ) -> None:
        name = dataloader.dataset.opt["name"]
        if self.validated.get(name) == current_iter:  # upstream scores the last step twice
            return
        self.validated[name], self.samples = current_iter, []
        with self._on_fast_path() as scored, at_their_depth(dataloader) as loader:
            self._log_scoring(name, scored)
            # Only the first rank validates, and a wrapped network would wait for the others.
            wrapped, self.net_g = self.net_g, self.get_bare_model(self.net_g)
            super().nondist_validation(loader, current_iter, tb_logger, save_img)
            self.net_g = wrapped
        for index, sample in enumerate(self.samples if tb_logger else ()):
            shown = loader.scaling.denormalize(sample).clamp(0, 1)
            tb_logger.add_image(f"samples/{name}/{index}", shown, current_iter)

    def _log_scoring(self, name: str, scored: nn.Module | None) -> None:
        line = f"Scoring [{self.scored_key}] on {name}"
        if scored is not None:
            with in_eval_mode(scored):
                line += f" with {cast(FastPath, scored.forward).describe()}"
        if self.opt["val"]["self_ensemble"]:
            line += ", as a self-ensemble"
        get_root_logger().info(f"{line}.")

    def get_current_visuals(self) -> dict[str, Tensor]:
        visuals = super().get_current_visuals()
        if len(self.samples) < SAMPLES:
            h, w = visuals["result"].shape[-2:]
            top, left = max(h - SAMPLE_SIDE, 0) // 2, max(w - SAMPLE_SIDE, 0) // 2
            shown = [visuals[key][0] for key in ("result", "gt") if key in visuals]
            crops = [
                image[:, top : top + SAMPLE_SIDE, left : left + SAMPLE_SIDE] for image in shown
            ]
            self.samples.append(torch.cat(crops, dim=2))
        return visuals

    def _update_best_metric_result(
        self, dataset_name: str, metric: str, val: Any, current_iter: Any
    ) -> None:
        score = float(val)  # a NumPy scalar would need pickled code in the training state
        super()._update_best_metric_result(dataset_name, metric, score, current_iter)
        self.scores.setdefault(dataset_name, {})[metric] = score
        first = (next(iter(self.validated)), next(iter(self.opt["val"]["metrics"])))
        best = self.best_metric_results[dataset_name][metric]
        if self.opt["is_train"] and self.writes and (dataset_name, metric) == first:
            now = {"val": score, "iter": current_iter}
            self._keep_best({"dataset": dataset_name, "metric": metric, **best, **now})

    def _keep_best(self, record: dict[str, Any]) -> None:
        path = Path(self.opt["path"]["models"], "net_g_best.pth")
        try:  # the run may have got further, and better, than the state that it resumed from
            kept = read_file(path).get("best", {})
        except UserError:
            kept = {}
        sign = 1 if record["better"] == "higher" else -1
        if math.isnan(record["val"]) or (kept and sign * kept["val"] > sign * record["val"]):
            return
        nets = [self.net_g, *([self.net_g_ema] if hasattr(self, "net_g_ema") else [])]
        weights = self.weights_of(nets, ["params", "params_ema"][: len(nets)])
        save_file(weights | self.checkpoint_record("best") | {"best": record}, path)
