"""What every model type gets beneath its own class: devices, schedule, saving and resuming."""

import functools
import io
from pathlib import Path
from typing import Any

import torch
from basicsr.models.base_model import BaseModel
from basicsr.utils import get_root_logger
from torch import Tensor, distributed, nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from lmlt_arch.common.errors import UserError
from lmlt_arch.common.files import write_atomically
from lmlt_arch.config.components import OPTIMIZERS
from lmlt_arch.config.option_file import as_data
from lmlt_arch.models.loss_log import RecentLosses, Unread
from lmlt_arch.training.resume import FORMAT, OWN_KEY, numbered_states
from lmlt_arch.weights.checkpoints import NETWORK_KEY, TRAINING_KEY, Fit, read_checkpoint

_FUSED = ("Adam", "AdamW")  # torch's fused SGD spoils its momentum if its first step is skipped
_OWN_CHOICE = {"fused", "foreach", "differentiable"}


class Diverged(UserError):
    pass


def save_file(content: dict[str, Any], path: Path) -> None:
    buffer = io.BytesIO()
    torch.save(content, buffer)
    write_atomically(path, buffer.getvalue())


class SafeModel(BaseModel):
    current_iter = 0
    saved_iter = 0  # of the newest training state
    weights_key = "params"  # where in its file `net_g` came from
    took_our_step = False
    experiment_record: dict[str, Any] = {}  # the settings that each state is saved with

    @functools.cached_property
    def writes(self) -> bool:
        """Whether this process saves files. A trial and a rescue set it."""
        return self.opt["rank"] == 0

    @functools.cached_property
    def recent_losses(self) -> RecentLosses:
        return RecentLosses(self.device)

    def model_to_device(self, net: nn.Module) -> nn.Module:
        if self.opt["dist"] and self.device.type == "cpu":  # upstream asks CUDA for a device
            return DistributedDataParallel(
                net, find_unused_parameters=self.opt["find_unused_parameters"]
            )
        if not self.opt["dist"] and self.opt["num_gpu"] > 1:  # upstream takes every card
            return DataParallel(net.to(self.device), list(range(self.opt["num_gpu"])))
        return super().model_to_device(net)

    def get_optimizer(self, optim_type: str, params: Any, lr: float, **settings: Any) -> Any:
        kind = OPTIMIZERS[optim_type]  # upstream knows only Adam
        plain = kind(params, lr, **settings)
        real = all(p.is_floating_point() for group in plain.param_groups for p in group["params"])
        if optim_type not in _FUSED or _OWN_CHOICE & settings.keys() or not real:
            return plain
        return kind([g | {"fused": True} for g in plain.param_groups], lr, **settings, fused=True)

    def update_learning_rate(self, current_iter: int, warmup_iter: int = -1) -> None:
        """From the options and the step alone. Upstream derives each rate from the last one, which
        carries warm-up into MultiStepLR for good, and an old schedule into a resumed run."""
        self.current_iter, position = current_iter, current_iter - 1
        for scheduler in self.schedulers:
            groups = scheduler.optimizer.param_groups
            for group in groups:
                group["lr"] = group["initial_lr"]
            turns = {*getattr(scheduler, "milestones", ()), *getattr(scheduler, "restarts", ())}
            for scheduler.last_epoch in (*sorted(t for t in turns if t < position), position):
                for group, rate in zip(groups, scheduler.get_lr(), strict=True):
                    group["lr"] = rate
            if current_iter < warmup_iter:
                for group in groups:
                    group["lr"] = group["initial_lr"] / warmup_iter * current_iter

    @torch.no_grad()
    def model_ema(self, decay: float = 0.999) -> None:
        # With the full decay, the average of a short run would be mostly its random start.
        decay = min(decay, (1 + self.current_iter) / (10 + self.current_iter))
        network = self.get_bare_model(self.net_g)
        averages, weights = list(self.net_g_ema.parameters()), list(network.parameters())
        torch._foreach_lerp_(averages, weights, 1 - decay)
        for average, buffer in zip(self.net_g_ema.buffers(), network.buffers(), strict=True):
            average.copy_(buffer)

    def reduce_loss_dict(self, loss_dict: dict[str, Tensor]) -> Unread:
        """Upstream waits for the GPU here. Every rank learns the mean, so all stop together."""
        names = list(loss_dict)
        means = torch.stack([loss.detach().float().mean() for loss in loss_dict.values()])
        if self.opt["dist"]:
            distributed.all_reduce(means)
            means /= self.opt["world_size"]
        self.recent_losses.add(self.current_iter, names, means)

        def read() -> dict[str, float]:
            self.stop_if_diverged()
            return dict(zip(names, means.tolist(), strict=True))

        return Unread(read)

    def stop_if_diverged(self) -> None:
        """Before anything is logged, scored or saved."""
        if fault := self.recent_losses.fault():
            step, name, value = fault
            raise self._diverged(f"The loss {name} is not finite ({value})", step)

    def validation(self, *arguments: Any, **settings: Any) -> None:
        self.stop_if_diverged()
        super().validation(*arguments, **settings)

    def _diverged(self, what: str, step: int) -> Diverged:
        kept = (
            f"The checkpoint of step {self.saved_iter:,} is intact"
            if self.saved_iter
            else "Nothing was saved"
        )
        return Diverged(
            f"{what} at step {step:,}, so training stopped. {kept}. "
            "Try a lower train.optim_g.lr, with --auto_resume."
        )

    def load_network(
        self, net: nn.Module, load_path: str, strict: bool = True, param_key: str | None = None
    ) -> None:
        """The plan has already refused, or reported, generator weights that do not fit."""
        if net is getattr(self, "net_g_ema", None):
            param_key = (
                None if self.opt["path"]["resume_state"] else self.opt["path"]["param_key_g"]
            )
        bare = self.get_bare_model(net)
        checkpoint = read_checkpoint(Path(load_path), param_key)
        state, key = checkpoint.state, checkpoint.key
        if net is self.net_g:
            self.weights_key = key
        get_root_logger().info(
            f"Loading {type(bare).__name__} model from {load_path}, with param key: [{key}]."
        )
        fit = Fit.of(bare, state)
        if strict and fit.gaps:
            raise UserError(f"{load_path} does not fit {type(bare).__name__}. Weights {fit.gaps}.")
        bare.load_state_dict(fit.matching, strict=False)

    def weights_of(self, nets: list[nn.Module], keys: list[str]) -> dict[str, Any]:
        content = {}
        for net, key in zip(nets, keys, strict=True):
            content[key] = {k: v.cpu() for k, v in self.get_bare_model(net).state_dict().items()}
            if not all(tensor.isfinite().all() for tensor in content[key].values()):
                raise self._diverged("The weights are not finite", self.current_iter)
        return content

    def save_network(
        self,
        net: nn.Module | list[nn.Module],
        net_label: str,
        current_iter: Any,
        param_key: Any = "params",
    ) -> None:
        self.stop_if_diverged()
        if self.writes:
            nets, keys = (net, param_key) if isinstance(net, list) else ([net], [param_key])
            name = f"{net_label}_{'latest' if current_iter == -1 else current_iter}.pth"
            record = self.checkpoint_record(self.current_iter) if net_label == "net_g" else {}
            save_file(self.weights_of(nets, keys) | record, Path(self.opt["path"]["models"], name))

    def checkpoint_record(self, step: int | str) -> dict[str, Any]:
        """What the generator's weights do not tell. BasicSR and spandrel pass over it."""
        training = self.opt["training_record"] | {"seed": self.opt["manual_seed"], "iter": step}
        return {NETWORK_KEY: as_data(self.opt["network_g"]), TRAINING_KEY: training}

    def own_state(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "seed": self.opt["manual_seed"],
            "origin": self.opt["resume_origin"],
            **self.experiment_record,
            "optimizer": type(self.optimizers[0]).__name__,
            "best": getattr(self, "best_metric_results", {}),
        }

    def save_training_state(self, epoch: int, current_iter: int) -> None:
        """Models call this after `save_network`, so a state never lacks its weights."""
        if current_iter == -1:
            return
        if self.writes:
            state = {
                "epoch": epoch,
                "iter": current_iter,
                "optimizers": [optimizer.state_dict() for optimizer in self.optimizers],
                "schedulers": [scheduler.state_dict() for scheduler in self.schedulers],
                OWN_KEY: self.own_state(),
            }
            save_file(state, Path(self.opt["path"]["training_states"], f"{current_iter}.state"))
            self._prune(current_iter)
        self.saved_iter = current_iter

    def _prune(self, newest: int) -> None:
        if keep := self.opt["logger"]["keep_checkpoints"]:
            states = numbered_states(Path(self.opt["path"]["training_states"]))
            for step in [step for step in states if step <= newest][:-keep]:
                states[step].unlink(missing_ok=True)
                for weights in Path(self.opt["path"]["models"]).glob(f"net_*_{step}.pth"):
                    weights.unlink(missing_ok=True)

    def resume_training(self, resume_state: dict[str, Any]) -> None:
        """Takes the optimisers' memory from the state, and their settings from the options."""
        self.current_iter = self.saved_iter = resume_state["iter"]
        for optimizer, saved in zip(self.optimizers, resume_state["optimizers"], strict=True):
            optimizer.load_state_dict(optimizer.state_dict() | {"state": saved["state"]})
        self.best_metric_results = resume_state.get(OWN_KEY, {}).get("best", {})
