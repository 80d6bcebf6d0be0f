"""What every model gets from us: its devices, learning rate, checkpoints and resuming."""

import io
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Any

import torch
from basicsr.models import base_model as upstream
from basicsr.utils import get_root_logger
from torch import Tensor, distributed, nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from lmlt_arch.common.errors import UserError
from lmlt_arch.common.files import write_atomically
from lmlt_arch.config.optimization import build_scheduler, optimizer_class
from lmlt_arch.config.option_file import as_data
from lmlt_arch.config.run_config import RunConfig
from lmlt_arch.config.schema import Component
from lmlt_arch.models.loss_log import LazyLosses, RecentLosses
from lmlt_arch.models.optimizer_modes import training_weights
from lmlt_arch.models.schedule import Schedule
from lmlt_arch.weights.checkpoints import Fit, read_checkpoint, with_record
from lmlt_arch.weights.entries import NETWORK_KEY, TRAINING_KEY
from lmlt_arch.weights.run_records import STATE_FORMAT, STATE_KEY, numbered_states
from lmlt_arch.weights.spandrel_networks import SpandrelNetwork

# Torch's fused SGD spoils its momentum if its first step is skipped.
_FUSED = (torch.optim.Adam, torch.optim.AdamW)


class Diverged(UserError):
    pass


class BaseModel(upstream.BaseModel):
    # A model with its own step lists here the keys of `train` and `val` that it implements.
    supported_keys: Collection[str] = ()

    def attach(self, config: RunConfig) -> None:
        """Gives the model its typed options. This is called before `__init__`."""
        self.run_config = config
        self.current_iter = self.saved_iter = 0  # `saved_iter` is that of the newest state
        self.loaded_key = "params"  # the key in its checkpoint that `net_g` came from
        self.saves_files = config.rank == 0
        self.recent_losses = RecentLosses(config.device)
        self.applied_keys: set[str] = set()  # of `train`, for the dry run to see
        self.validation_scores: dict[int, float] = {}  # of the first set and metric, by iteration
        self._schedules: dict[Any, Schedule] = {}  # by scheduler
        self._saved_labels: set[str] = set()  # such as "net_g"

    @classmethod
    def step_owner(cls) -> type:
        """Returns the class whose `optimize_parameters` BasicSR calls."""
        return next(base for base in cls.__mro__ if "optimize_parameters" in vars(base))

    def model_to_device(self, net: nn.Module) -> nn.Module:
        config = self.run_config
        if config.is_distributed and not config.num_gpu:  # upstream would ask CUDA for a device
            unused = config.options.find_unused_parameters
            return DistributedDataParallel(net, find_unused_parameters=unused)
        if not config.is_distributed and config.num_gpu > 1:  # upstream would take every GPU
            return DataParallel(net.to(self.device), list(range(config.num_gpu)))
        return super().model_to_device(net)

    def get_optimizer(self, optim_type: str, params: Any, lr: float, **settings: Any) -> Any:
        """Upstream knows only Adam. Ours is fused, unless the options choose an implementation."""
        kind = optimizer_class(optim_type, "train.optim_*")
        plain = kind(params, lr=lr, **settings)
        real = all(p.is_floating_point() for group in plain.param_groups for p in group["params"])
        chosen = settings.keys() & {"fused", "foreach", "differentiable"}
        if kind not in _FUSED or chosen or not real:
            return plain
        return kind([g | {"fused": True} for g in plain.param_groups], lr, **settings, fused=True)

    def setup_schedulers(self) -> None:
        """Upstream knows only two."""
        section = Component(**self.opt["train"]["scheduler"])
        options = self.run_config.options
        self.schedulers += [build_scheduler(each, section, options) for each in self.optimizers]

    def update_learning_rate(self, current_iter: int, warmup_iter: int = -1) -> None:
        self.current_iter = current_iter
        for scheduler in self.schedulers:
            if scheduler not in self._schedules:
                self._schedules[scheduler] = Schedule(scheduler)
            self._schedules[scheduler].move_to(current_iter, warmup_iter, self.validation_scores)

    @torch.no_grad()
    def model_ema(self, decay: float = 0.999) -> None:
        self.applied_keys.add("ema_decay")
        # With the full decay, the average of a short run would be mostly its random start.
        decay = min(decay, (1 + self.current_iter) / (10 + self.current_iter))
        network = self.get_bare_model(self.net_g)
        averages = list(self.net_g_ema.parameters())
        weights = list(network.parameters())
        torch._foreach_lerp_(averages, weights, 1 - decay)
        for average, buffer in zip(self.net_g_ema.buffers(), network.buffers(), strict=True):
            average.copy_(buffer)

    def reduce_loss_dict(self, loss_dict: dict[str, Tensor]) -> LazyLosses:
        """Averages over all ranks, so that they stop together, without waiting for the GPU."""
        names = list(loss_dict)
        means = torch.stack([loss.detach().float().mean() for loss in loss_dict.values()])
        if self.run_config.is_distributed:
            distributed.all_reduce(means)
            means /= self.run_config.world_size
        self.recent_losses.add(self.current_iter, names, means)

        def read() -> dict[str, float]:
            self.stop_if_diverged()
            return dict(zip(names, means.tolist(), strict=True))

        return LazyLosses(read)

    def stop_if_diverged(self) -> None:
        """This is called before anything is logged, scored or saved."""
        fault = self.recent_losses.first_not_finite()
        if fault:
            iteration, name, value = fault
            raise self._diverged(f"The loss {name} is not finite ({value})", iteration)

    def _diverged(self, what: str, iteration: int) -> Diverged:
        kept = f"The checkpoint of iteration {self.saved_iter:,} is intact"
        return Diverged(
            f"{what} at iteration {iteration:,}, so training stopped. "
            f"{kept if self.saved_iter else 'Nothing was saved'}. "
            "Try a lower train.optim_g.lr, with --auto_resume."
        )

    def validation(self, *arguments: Any, **settings: Any) -> None:
        self.stop_if_diverged()
        super().validation(*arguments, **settings)

    def load_network(
        self, net: nn.Module, load_path: str, strict: bool = True, param_key: str | None = None
    ) -> None:
        """Takes a checkpoint in any wrapping, and never unpickles code."""
        if net is getattr(self, "net_g_ema", None):  # it starts as `net_g` does, unless it resumes
            config = self.run_config
            param_key = None if config.resume_state else config.options.path.param_key_g
        bare = self.get_bare_model(net)
        checkpoint = read_checkpoint(Path(load_path), param_key)
        name = type(bare).__name__
        fit = Fit.of(bare, checkpoint.state)
        key = checkpoint.key or "bare state dict"
        if net is self.net_g:
            self.loaded_key = key
        get_root_logger().info(f"Loading {name} model from {load_path}, with param key: [{key}].")
        if isinstance(bare, SpandrelNetwork):  # it was built from these weights
            return
        if strict and fit.gaps:
            raise UserError(f"{load_path} does not fit {name}. Weights {fit.gaps}.")
        bare.load_state_dict(fit.matching, strict=False)

    def save_network(
        self, net: Any, net_label: str, current_iter: Any, param_key: Any = "params"
    ) -> None:
        """As upstream's, `net` and `param_key` may both be lists."""
        self.stop_if_diverged()
        if self.saves_files:
            nets = zip(param_key, net, strict=True) if isinstance(net, list) else [(param_key, net)]
            record = self._checkpoint_record(self.current_iter) if net_label == "net_g" else {}
            name = f"{net_label}_{'latest' if current_iter == -1 else current_iter}"
            self._save_checkpoint(name, dict(nets), record)
            self._saved_labels.add(net_label)

    def _checkpoint_record(self, iteration: int | str) -> dict[str, Any]:
        """Returns what the generator's weights do not tell. BasicSR and spandrel ignore it."""
        config = self.run_config
        training = config.checkpoint_record | {"seed": config.seed, "iter": iteration}
        return {
            NETWORK_KEY: as_data(config.options.network_g.for_basicsr()),
            TRAINING_KEY: training,
        }

    def _save_checkpoint(
        self, name: str, nets: dict[str, nn.Module], record: dict[str, Any]
    ) -> None:
        content = {}
        for key, net in nets.items():
            state = {k: v.cpu() for k, v in self.get_bare_model(net).state_dict().items()}
            if not all(tensor.isfinite().all() for tensor in state.values()):
                raise self._diverged("The weights are not finite", self.current_iter)
            content[key] = with_record(state, record)
        _save(content | record, self.run_config.folder / "models" / f"{name}.pth")

    def _own_state(self) -> dict[str, Any]:
        """Returns what a training state holds beside BasicSR's entries."""
        return self.run_config.state_record | {
            "format": STATE_FORMAT,
            "seed": self.run_config.seed,
            "optimizer": self.run_config.options.train.optim_g.type,
            "counters": [list(map(partial(_counters, o), o.param_groups)) for o in self.optimizers],
            # The checkpoint has other values, and the way back from those is not exact.
            "training_weights": [weight.detach() for weight in training_weights(self.optimizers)],
            "scores": self.validation_scores,
            "best": getattr(self, "best_metric_results", {}),
        }

    def training_state(self, epoch: int, current_iter: int) -> dict[str, Any]:
        return {
            "epoch": epoch,
            "iter": current_iter,
            "optimizers": [optimizer.state_dict() for optimizer in self.optimizers],
            "schedulers": [scheduler.state_dict() for scheduler in self.schedulers],
            STATE_KEY: self._own_state(),
        }

    def save_training_state(self, epoch: int, current_iter: int) -> None:
        """Models call this after `save_network`, so a state never lacks its weights."""
        if current_iter == -1:
            return
        if self.saves_files:
            state = self.training_state(epoch, current_iter)
            _save(state, self.run_config.folder / "training_states" / f"{current_iter}.state")
            self._remove_old_checkpoints(current_iter)
        self.saved_iter = current_iter

    def _remove_old_checkpoints(self, newest: int) -> None:
        keep = self.run_config.options.logger.keep_checkpoints
        if keep:
            states = numbered_states(self.run_config.folder)
            for old in [iteration for iteration in states if iteration <= newest][:-keep]:
                states[old].unlink(missing_ok=True)
                for label in self._saved_labels:  # any other name is a copy of the user's
                    (self.run_config.folder / f"models/{label}_{old}.pth").unlink(missing_ok=True)

    def resume_training(self, resume_state: dict[str, Any]) -> None:
        """Takes the optimizers' moments from the state, but their settings from the options."""
        self.current_iter = self.saved_iter = resume_state["iter"]
        own = resume_state[STATE_KEY]
        for optimizer, saved, counters in zip(
            self.optimizers, resume_state["optimizers"], own["counters"], strict=True
        ):
            _restore(optimizer, saved, counters)
        if own["training_weights"]:
            weights = training_weights(self.optimizers)
            for weight, values in zip(weights, own["training_weights"], strict=True):
                weight.detach().copy_(values)
        self.best_metric_results = own["best"]
        self.validation_scores = own["scores"]


def _counters(optimizer: Any, group: dict[str, Any]) -> list[str]:
    """Returns the keys of a parameter group that have changed in training, such as Adan's step."""
    keys = [key for key in group if key not in ("params", "lr")]
    return [key for key in keys if repr(group[key]) != repr(optimizer.defaults.get(key, ...))]


def _restore(optimizer: Any, saved: dict[str, Any], counters: list[list[str]]) -> None:
    """Loads a saved state, and of its parameter groups only the counters."""
    groups = optimizer.state_dict()["param_groups"]
    for group, old, keys in zip(groups, saved["param_groups"], counters, strict=False):
        of_scheduler = group.keys() - optimizer.defaults.keys()  # such as `initial_lr`
        group |= {key: old[key] for key in keys if key not in of_scheduler}
    optimizer.load_state_dict(saved | {"param_groups": groups})


def _save(content: dict[str, Any], path: Path) -> None:
    buffer = io.BytesIO()
    torch.save(content, buffer)
    write_atomically(path, buffer.getvalue())
