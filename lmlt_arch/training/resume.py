"""Finds the training state to resume from, and the weights that belong to it."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lmlt_arch.common.errors import UserError
from lmlt_arch.config.option_file import Values
from lmlt_arch.config.run_config import RunConfig
from lmlt_arch.config.schema import Options
from lmlt_arch.training.migration import migrated_state
from lmlt_arch.weights.checkpoints import read_checkpoint, read_file
from lmlt_arch.weights.run_records import STATE_KEY, numbered_states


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
        return self.state[STATE_KEY]


def find_resume(
    config: RunConfig, written: Values, auto_resume: bool, notes: list[str]
) -> Resume | None:
    """Returns the state to go on from, or None for a new run. `written` is the option file."""
    named = config.options.path.resume_state
    found = None
    skipped: list[str] = []
    if auto_resume:
        found, skipped = _newest_intact(config)
    # A named state comes first, until the run that started from it has saved one of its own.
    if named and not (found and _started_from(found, Path(named))):
        found = replace(_read(Path(named), config), named=True)
        skipped = []
    if skipped and not found:
        raise UserError(
            "\n".join(skipped[:3]) + "\nEvery file in training_states/ is corrupt, so the run "
            "cannot be resumed. To start afresh, leave out --auto_resume."
        )
    if found is None:
        return None
    checkpoint = read_checkpoint(found.weights["g"]) if "g" in found.weights else None
    state = migrated_state(found.state, found.path, checkpoint, written, config.options)
    found = replace(found, state=state)
    _check(found, config.options)
    notes += skipped
    return found


def _newest_intact(config: RunConfig) -> tuple[Resume | None, list[str]]:
    """Also returns a note on each newer state that is corrupt."""
    skipped: list[str] = []
    for path in reversed(numbered_states(config.folder).values()):
        try:
            return _read(path, config), skipped
        except UserError as error:
            skipped.append(f"Skipping {path.name}. {error}")
    return None, skipped


def _started_from(resume: Resume, state: Path) -> bool:
    origin = resume.state.get(STATE_KEY, {}).get("origin")  # it is not migrated yet
    return bool(origin) and Path(origin).resolve() == state.resolve()


def _check(resume: Resume, options: Options) -> None:
    train = options.train
    if resume.iteration > train.total_iter:
        raise UserError(f"{resume.path} is past train.total_iter, which is {train.total_iter:,}.")
    optimizer = resume.own["optimizer"]
    if optimizer != train.optim_g.type:
        raise UserError(f"train.optim_g.type: {resume.path} was trained with {optimizer}.")
    if resume.own["training_weights"] and options.path.ignore_resume_networks:
        raise UserError(
            f"path.ignore_resume_networks: the optimizer in {resume.path} holds the weights too."
        )


def _read(path: Path, config: RunConfig) -> Resume:
    state = read_file(path)
    options = config.options
    weights = {}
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
