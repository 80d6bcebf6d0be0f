"""Whether a resumed run is still the experiment that its state was saved in."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from lmlt_arch.common.errors import UserError
from lmlt_arch.config.option_file import Options
from lmlt_arch.training import experiment
from lmlt_arch.training.experiment import BATCH, CODE, DRAWS, IMAGES, Settings
from lmlt_arch.training.resume import Resume
from lmlt_arch.weights.checkpoints import read_checkpoint
from lmlt_arch.weights.run_records import copied_options

_SEED, _SCORING = "manual_seed", "the way of scoring"
_MAY_CHANGE = re.compile(
    rf"train\.(total_iter|warmup_iter|scheduler\..*|optim_\w+\.lr|precision)|{CODE}"
)


@dataclass
class Continuity:
    settings: Settings
    # For each edit in the middle of the run: its iteration, and a digest of the settings before it.
    history: list[list[Any]] = field(default_factory=list)
    changed: list[str] = field(default_factory=list)  # since the state was saved

    @property
    def experiment(self) -> str:
        return experiment.digest(experiment.identity(self.settings), self.history)

    def compares(self, best: dict[str, Any], name: str, metric: str, opt: Options) -> bool:
        """Whether a best score from before the resume measures what that metric now does."""
        keys = [key for key, s in opt["datasets"].items() if key != "train" and s["name"] == name]
        section = ((opt["val"] or {}).get("metrics") or {}).get(metric)
        if not (keys and section and best.get("better") == section["better"]):
            return False
        prefixes = (f"datasets.{keys[0]}.", f"val.metrics.{metric}.", "val.self_ensemble", _SCORING)
        return not any(key.startswith(prefixes) for key in self.changed)

    def comparable_scores(self, best: dict[str, Any], opt: Options) -> dict[str, Any]:
        """Of a state's best scores by set and metric. BasicSR needs all of a set's, or none."""
        metrics = (opt["val"] or {}).get("metrics") or {}
        return {
            name: {metric: scores[metric] for metric in metrics}
            for name, scores in best.items()
            if all(self.compares(scores.get(metric, {}), name, metric, opt) for metric in metrics)
        }


def continue_from(resume: Resume, now: Settings, opt: Options, notes: list[str]) -> Continuity:
    """Refuses other changes than those of the schedule, unless the user named the state."""
    recorded = resume.own.get("settings") or _settings_of_a_copy(resume, now)
    before = recorded or dict(now)
    if resume.is_older:
        before = _with_what_the_files_tell(resume, before)
    # The run started from these weights, whatever the file names now.
    now = {key: value for key, value in now.items() if key != experiment.FIRST_WEIGHTS}
    now |= {key: value for key, value in before.items() if key == experiment.FIRST_WEIGHTS}
    seeds = resume.own.get("seed"), opt[_SEED]
    old, new = ({} if None in seeds else {_SEED: seed} for seed in seeds)
    changed = experiment.changed_keys(before | old, now | new)
    edits = [key for key in changed if not experiment.is_for_validation(key)]
    lines = {key: _describe(key, before | old, now | new) for key in edits}
    if (refused := [key for key in edits if not _MAY_CHANGE.fullmatch(key)]) and not resume.named:
        raise UserError(
            f"--auto_resume would go on from {resume.path}, which was trained with other settings:"
            + "".join(f"\n  {lines[key]}" for key in refused)
            + "\nUndo that, or change `name` to start afresh. To go on from those weights as a new "
            "experiment, name the state as path.resume_state."
        )
    history = list(resume.own.get("history", []))
    if edits or not recorded:  # so that `report` never averages it with an unedited run
        history.append([resume.state["iter"], experiment.identity(before) if recorded else None])
    if edits:
        notes.append(f"From here on, this is a new experiment. {' '.join(lines.values())}")
    if resume.is_older and any(key.endswith((".mean", ".std")) for key in before):
        changed.append(_SCORING)  # such a run scored its images while they were normalized
    return Continuity(now, history, changed)


def _describe(key: str, before: Settings, now: Settings) -> str:
    if key == CODE:
        return "The code of your classes has changed."
    if key.endswith(f".{IMAGES}"):
        return f"The images of {key.removesuffix(f'.{IMAGES}')} have changed."
    old, new = (each.get(key, "the default") for each in (before, now))
    return f"{key.capitalize() if key in (BATCH, DRAWS) else key} was {old} and is now {new}."


def _settings_of_a_copy(resume: Resume, now: Settings) -> Settings | None:
    """An older state of ours holds no settings, but its run has a copy of the option file."""
    with suppress(UserError):
        if resume.own and (written := copied_options(resume.path)):
            copied = experiment.written_settings(written)
            # A set with the same options is taken to hold the same images.
            edited = {key.rpartition(".")[0] for key in _keys_that_differ(copied, now)}
            unknown = [k for k in now if k.endswith(IMAGES) and k.rpartition(".")[0] not in edited]
            return copied | {key: now[key] for key in (BATCH, DRAWS, CODE, *unknown)}
    return None


def _keys_that_differ(copied: Settings, now: Settings) -> list[str]:
    return experiment.changed_keys(copied, {k: v for k, v in now.items() if not k.endswith(IMAGES)})


def _with_what_the_files_tell(resume: Resume, before: Settings) -> Settings:
    """An older state and its checkpoint outrank the copy, which the user may have edited."""
    if data := resume.own.get("data"):
        before = before | {BATCH: data["batch"], DRAWS: data["draws"]}
    if "g" in resume.weights and (network := read_checkpoint(resume.weights["g"]).network_g):
        before = {key: value for key, value in before.items() if not key.startswith("network_g.")}
        before |= experiment.flat_settings({"network_g": experiment.without_defaults(network)})
    return before
