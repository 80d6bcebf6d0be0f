"""From a validated file to the dictionary that BasicSR's pipelines expect."""

import os
from pathlib import Path

import torch
from basicsr.utils.dist_util import get_dist_info
from torch import distributed

from lmlt_arch.common.errors import UserError, suggestion
from lmlt_arch.config.option_file import Options
from lmlt_arch.config.schema import Validation
from lmlt_arch.data.sources import WEIGHTS_FOLDER
from lmlt_arch.engine.missing_gpu import why_no_gpu

DEBUG_FREQUENCY = 8


def complete(opt: Options, root: Path, training: bool, debug: bool, notes: list[str]) -> None:
    """Adds, in place, what BasicSR's `parse_options` adds."""
    opt["is_train"], opt["dist"] = training, distributed.is_initialized()
    opt["rank"], opt["world_size"] = get_dist_info()
    _settle_devices(opt, notes)
    _settle_datasets(opt)
    _settle_paths(opt, root)

    if not training:
        opt["val"] = opt["val"] or Validation().model_dump()
        return
    if opt["train"] is None:
        raise UserError("train: this section is required. For a test file, run `basicsr test`.")
    if len(opt["datasets"]) == 1:
        opt["val"] = None
    elif not (opt["val"] and opt["val"]["val_freq"]):
        raise UserError("val.val_freq: this key is required, as there is a validation set.")
    if debug:  # only the flag does this, never a word in the name
        opt["logger"] |= {"print_freq": 1, "save_checkpoint_freq": DEBUG_FREQUENCY}
        opt["logger"] |= {"use_tb_logger": False, "wandb": None}
        if opt["val"]:
            opt["val"]["val_freq"] = DEBUG_FREQUENCY


def _settle_devices(opt: Options, notes: list[str]) -> None:
    present = torch.cuda.device_count() if torch.cuda.is_available() else 0
    wanted = present if opt["num_gpu"] == "auto" else opt["num_gpu"]
    if not present and opt["num_gpu"] != 0 and (reason := why_no_gpu()):
        notes.append(f"This machine has a GPU, but the run will use the CPU: {reason}.")
    elif wanted > present:
        using = f"using {present}" if present else "running on the CPU"
        notes.append(f"num_gpu is {wanted}, but this machine has {present}: {using}.")
    opt["num_gpu"] = min(wanted, present)


def _settle_datasets(opt: Options) -> None:
    opt["datasets"] = {key: dataset for key, dataset in opt["datasets"].items() if dataset}
    phases = ("train", "val") if opt["is_train"] else ("test", "val")
    if opt["is_train"] and "train" not in opt["datasets"] and opt["train"] is None:
        raise UserError("This file has no training set. For a test file, run `basicsr test`.")
    for key, dataset in opt["datasets"].items():
        phase = key.partition("_")[0]
        if phase not in phases or key.startswith("train_"):
            raise UserError(f"datasets: unknown key {key}. {suggestion(phase, phases)}")
        dataset |= {"phase": phase, "scale": opt["scale"]}
        # The run keeps one loader, whose workers already read ahead.
        dataset |= {"prefetch_mode": None, "persistent_workers": False}
        dataset["pin_memory"] &= opt["num_gpu"] > 0
        dataset["num_worker_per_gpu"] = min(dataset["num_worker_per_gpu"], os.cpu_count() or 1)
    if not opt["datasets"] or (opt["is_train"] and "train" not in opt["datasets"]):
        raise UserError(f"datasets.{phases[0]}: this section is required.")
    scored = [dataset["name"] for key, dataset in opt["datasets"].items() if key != "train"]
    if twice := [name for name in scored if scored.count(name) > 1]:
        raise UserError(f"datasets: two are named {twice[0]}, so their scores would be mixed up.")


def _settle_paths(opt: Options, root: Path) -> None:
    path = opt["path"]
    for key, value in path.items():
        if value and (key == "resume_state" or key.startswith("pretrain_network")):
            path[key] = os.path.expanduser(value)
    if opt["is_train"]:
        if opt["name"] == WEIGHTS_FOLDER.name:
            raise UserError(f"name: {opt['name']} is the folder of downloaded weights.")
        home = root / "experiments" / opt["name"]
        path |= {"experiments_root": str(home), "models": str(home / "models")}
        path["training_states"] = str(home / "training_states")
    else:
        home = root / "results" / opt["name"]
        path["results_root"] = str(home)
    path |= {"log": str(home), "visualization": str(home / "visualization")}
