"""The options of a run together with what was found out for it, and both as BasicSR's dict."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from basicsr.utils.dist_util import get_dist_info
from torch import distributed

from lmlt_arch.config.schema import Options
from lmlt_arch.engine.geometry import Geometry


@dataclass(kw_only=True)
class RunConfig:
    """Everything that a model is built from."""

    options: Options
    is_train: bool
    num_gpu: int  # that this machine really has, and the run uses
    geometry: Geometry | None  # None if the network takes more than an image
    seed: int = 0
    # The checkpoint and its key that each network loads, by the label "g" or "d".
    weights: dict[str, tuple[Path, str | None]] = field(default_factory=dict)
    resume_state: Path | None = None
    # The size of micro-batches that the dry run has found, by the iteration from which it holds.
    # None stands for the whole batch. No state records it, since a run may move to another GPU.
    fitted_micro_batches: dict[int, int | None] = field(default_factory=dict)
    # What each checkpoint, and each training state, will record about the run.
    checkpoint_record: dict[str, Any] = field(default_factory=dict)
    state_record: dict[str, Any] = field(default_factory=dict)

    @property
    def folder(self) -> Path:
        return Path.cwd() / ("experiments" if self.is_train else "results") / self.options.name

    @property
    def device(self) -> torch.device:
        return torch.device("cuda" if self.num_gpu else "cpu")

    @property
    def is_distributed(self) -> bool:
        return distributed.is_initialized()

    @property
    def rank(self) -> int:
        return get_dist_info()[0]

    @property
    def world_size(self) -> int:
        return get_dist_info()[1]

    @property
    def devices(self) -> int:
        """The number of GPUs or processes that share a batch."""
        return self.world_size if self.is_distributed else max(self.num_gpu, 1)

    @property
    def batch_per_device(self) -> int:
        section = self.options.datasets["train"]
        return section.batch_size_per_gpu or (section.batch_size or 0) // self.devices

    @property
    def batch(self) -> int:
        """The batch of this process. Without a launcher, one process drives all its GPUs."""
        return self.batch_per_device * self.devices // self.world_size

    def micro_batch_size(self, iteration: int) -> int | None:
        """Returns the patches of one forward pass in that iteration, or None for all of them."""
        begun = [first for first in self.fitted_micro_batches if first <= iteration]
        fitted = self.fitted_micro_batches[max(begun)] if begun else None
        return self.options.train.micro_batch_size or fitted

    @property
    def replays_cuda_graphs(self) -> bool:
        """Whether a compiled step can. A replay overwrites the gradients of earlier micro-batches.

        A graph's memory serves nothing else, so one stage in micro-batches rules it out for all.
        """
        is_split = self.options.train.micro_batch_size or any(self.fitted_micro_batches.values())
        return self.num_gpu > 0 and self.devices == self.world_size and not is_split

    def describe_devices(self) -> str:
        where = f"the CPU in {self.devices} processes" if self.is_distributed else "the CPU"
        if self.num_gpu:
            gpus = "GPUs" if self.devices > 1 else "GPU"
            present = torch.cuda.device_count()
            where = f"{self.devices} {gpus} ({torch.cuda.get_device_name()})"
            if not self.is_distributed and present > self.devices:
                where += f" of this machine's {present}"
        if not self.is_train:
            return f"Testing on {where}."
        batch = f"{self.batch_per_device * self.devices:,}"
        if self.devices > 1:
            batch += f" ({self.devices} x {self.batch_per_device:,})"
        return f"Training on {where}, with a total batch of {batch}."

    def for_basicsr(self) -> dict[str, Any]:
        """Returns a new `opt`, as BasicSR's `parse_options` would have made it."""
        options = self.options
        folder = self.folder
        opt = options.model_dump(by_alias=True)
        opt |= {"is_train": self.is_train, "num_gpu": self.num_gpu, "manual_seed": self.seed}
        opt |= {"dist": self.is_distributed, "rank": self.rank, "world_size": self.world_size}
        opt["datasets"] = {k: s.for_basicsr(k, options.scale) for k, s in options.datasets.items()}
        if self.is_train:
            opt["datasets"]["train"]["batch_size_per_gpu"] = self.batch_per_device
        opt["val"]["metrics"] = opt["val"]["metrics"] or None
        opt["val"] = opt["val"] if options.scored_sets else None

        path = opt["path"]
        for key, value in options.path.extra.items():
            if value and key.startswith("pretrain_network"):
                path[key] = os.path.expanduser(value)
        for label, (file, param_key) in self.weights.items():
            path |= {f"pretrain_network_{label}": str(file), f"param_key_{label}": param_key}
        path["resume_state"] = self.resume_state and str(self.resume_state)
        path["log"] = path["experiments_root" if self.is_train else "results_root"] = str(folder)
        return opt | {"path": path | {name: str(folder / name) for name in self.subfolders}}

    @property
    def subfolders(self) -> list[str]:
        states = ["models", "training_states"] if self.is_train else []
        return [*states, "visualization"]
