"""Finding the training state to resume from.

A state has BasicSR's four keys, and under `OWN_KEY` what it lacks. BasicSR ignores that key.
"""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lmlt_arch.common.errors import UserError
from lmlt_arch.config.option_file import Options
from lmlt_arch.weights.checkpoints import read_file

OWN_KEY = "lmlt_arch"
FORMAT = 1


@dataclass(frozen=True)
class Resume:
    path: Path
    state: dict[str, Any]
    weights: dict[str, Path]  # by network: "g", and "d" for a GAN
    named: bool = False  # by `path.resume_state`, not found by --auto_resume

    @property
    def own(self) -> dict[str, Any]:
        return self.state.get(OWN_KEY, {})

    @property
    def is_older(self) -> bool:
        """Whether the state lacks its settings, as those of 891f917 and of upstream BasicSR do."""
        return "settings" not in self.own


def numbered_states(folder: Path) -> dict[int, Path]:
    """Oldest first."""
    paths = [path for path in folder.glob("*.state") if re.fullmatch("[0-9]+", path.stem)]
    return dict(sorted((int(path.stem), path) for path in paths))


def _read(path: Path, opt: Options) -> Resume:
    state = read_file(path)
    if not {"iter", "epoch", "optimizers", "schedulers"} <= state.keys():
        raise UserError(f"{path} is not a training state.")
    weights = {}
    for key in opt:
        if key.startswith("network_") and key not in (opt["path"]["ignore_resume_networks"] or ()):
            label = key.removeprefix("network_")
            name = f"net_{label}_{state['iter']}.pth"
            places = [path.parent.parent / "models", path.parent, Path(opt["path"]["models"])]
            weights[label] = next(
                (p / name for p in places if (p / name).exists()), places[0] / name
            )
            read_file(weights[label])
    return Resume(path, state, weights)


def _newest_whole(opt: Options, notes: list[str]) -> Resume | None:
    for path in reversed(numbered_states(Path(opt["path"]["training_states"])).values()):
        try:
            return _read(path, opt)
        except UserError as error:
            notes.append(f"Passing over {path.name}. {error}")
    return None


def find_resume(opt: Options, notes: list[str]) -> Resume | None:
    named = opt["path"]["resume_state"]
    skipped: list[str] = []
    found = _newest_whole(opt, skipped) if opt["auto_resume"] else None
    # A named state comes first, until a run that started from it has saved one of its own.
    origin = found and found.own.get("origin")
    if named and not (origin and Path(origin).resolve() == Path(named).resolve()):
        found, skipped = replace(_read(Path(named), opt), named=True), []
    if skipped and not found:
        raise UserError(
            "\n".join(
                [*skipped[:3], "No state is whole. To start afresh, leave out --auto_resume."]
            )
        )
    if found and found.own.get("format", FORMAT) > FORMAT:
        raise UserError(f"{found.path} was written by a newer lmlt-arch. Upgrade to resume it.")
    notes += skipped
    return found
