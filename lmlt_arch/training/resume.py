"""Finds the training state to resume from, and the weights that belong to it."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lmlt_arch.common.errors import UserError
from lmlt_arch.config.run_config import RunConfig
from lmlt_arch.weights.checkpoints import read_file
from lmlt_arch.weights.run_records import STATE_FORMAT, STATE_KEY, numbered_states


@dataclass(frozen=True)
class Resume:
    path: Path
    state: dict[str, Any]
    weights: dict[str, Path]  # by network: "g", and "d" for a GAN
    named: bool = False  # whether `path.resume_state` names it. Otherwise --auto_resume found it

    @property
    def iteration(self) -> int:
        return self.state["iter"]

    @property
    def own(self) -> dict[str, Any]:
        """The entries that we add to BasicSR's."""
        return self.state.get(STATE_KEY, {})

    @property
    def has_settings(self) -> bool:
        """False for the states of upstream BasicSR, and of our releases that stored no settings."""
        return "settings" in self.own


def find_resume(config: RunConfig, auto_resume: bool, notes: list[str]) -> Resume | None:
    named, train = config.options.path.resume_state, config.options.train
    found, skipped, states = None, [], numbered_states(config.folder)
    for path in reversed(states.values()) if auto_resume else ():
        try:
            found = _read(path, config)
            break
        except UserError as error:
            skipped.append(f"Skipping {path.name}. {error}")
    # A named state comes first, until the run that started from it has saved one of its own.
    origin = found and found.own.get("origin")
    if named and not (origin and Path(origin).resolve() == Path(named).resolve()):
        found, skipped = replace(_read(Path(named), config), named=True), []
    if skipped and not found:
        raise UserError(
            "\n".join(skipped[:3]) + "\nEvery file in training_states/ is corrupt, so the run "
            "cannot be resumed. To start afresh, leave out --auto_resume."
        )
    if found is None:
        return None
    if found.own.get("format", STATE_FORMAT) > STATE_FORMAT:
        raise UserError(f"{found.path} was written by a newer lmlt-arch. Upgrade to resume it.")
    if found.iteration > train.total_iter:
        raise UserError(f"{found.path} is past train.total_iter, which is {train.total_iter:,}.")
    if (used := found.own.get("optimizer", "Adam")) != train.optim_g.type:
        raise UserError(f"train.optim_g.type: {found.path} was trained with {used}.")
    if found.own.get("training_weights") and config.options.path.ignore_resume_networks:
        raise UserError(
            f"path.ignore_resume_networks: the optimizer in {found.path} holds the weights too."
        )
    notes += skipped
    return found


def _read(path: Path, config: RunConfig) -> Resume:
    state, options, weights = read_file(path), config.options, {}
    if not {"iter", "epoch", "optimizers", "schedulers"} <= state.keys():
        raise UserError(f"{path} is not a training state.")
    for key in ("network_g", *options.extra):
        if key.startswith("network_") and key not in (options.path.ignore_resume_networks or ()):
            label = key.removeprefix("network_")
            folders = (path.parent.parent / "models", path.parent, config.folder / "models")
            files = [folder / f"net_{label}_{state['iter']}.pth" for folder in folders]
            weights[label] = next((file for file in files if file.exists()), files[0])
            read_file(weights[label])  # it raises if they are corrupt
    return Resume(path, state, weights)
