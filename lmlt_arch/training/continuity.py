"""Decides whether a resumed run is still the experiment that its state was saved in."""

import ast
import inspect
import re
import textwrap
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from basicsr.utils import registry
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lmlt_arch.common.errors import UserError, is_user_code
from lmlt_arch.config import settings as flat
from lmlt_arch.config.optimization import follows_validation
from lmlt_arch.config.option_file import Values
from lmlt_arch.config.schema import Options
from lmlt_arch.config.settings import (
    BATCH,
    CODE,
    CONTENT,
    DRAWS,
    FILES,
    FIRST_WEIGHTS,
    IMAGES,
    STARTING,
    Settings,
)
from lmlt_arch.config.user_classes import user_subclasses
from lmlt_arch.data.mixed_dataset import parts_of
from lmlt_arch.training.file_contents import with_contents
from lmlt_arch.training.resume import Resume

_SEED = "manual_seed"
_MAY_CHANGE = re.compile(
    rf"train\.(total_iter|warmup_iter|scheduler\..*|optim_\w+\.lr|precision)|{CODE}"
)


def current_settings(
    written: Values,
    options: Options,
    datasets: dict[str, Any],
    total_batch: int,
    network: nn.Module,
) -> Settings:
    """Returns the file's settings, with digests of the data, the weights and the user's classes."""
    settings = with_contents(flat.settings_of(written), options.path)
    names = [value for key, value in settings.items() if not flat.is_for_validation(key)]
    registries = (each for each in vars(registry).values() if isinstance(each, registry.Registry))
    used = {item for each in registries for name, item in each if name in names}
    used |= set(map(type, network.modules()))
    for base in (Optimizer, LRScheduler):
        used |= {kind for name, kind in user_subclasses(base).items() if name in names}
    code = {_source(base) for item in used for base in getattr(item, "__mro__", [item])}
    for key, dataset in datasets.items():
        fingerprint = getattr(dataset, "fingerprint", None)
        if fingerprint:
            settings[f"datasets.{key}.{IMAGES}"] = fingerprint
            digests = [getattr(part, "files_digest", None) for part in parts_of(dataset)]
            settings[f"datasets.{key}.{FILES}{CONTENT}"] = flat.digest(digests)
    found = {BATCH: total_batch, DRAWS: len(datasets["train"]), CODE: flat.digest(sorted(code))}
    return settings | found


def _source(item: Any) -> str:
    """Returns the code of a user's class or function, without its comments and layout."""
    with suppress(OSError, TypeError, SyntaxError):
        if is_user_code(inspect.getfile(item)):
            return ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(item))))
    return ""


@dataclass
class Continuity:
    settings: Settings = field(default_factory=dict)
    # For each edit in the middle of the run: its iteration, and a digest of the settings before it.
    history: list[list[Any]] = field(default_factory=list)
    changed: list[str] = field(default_factory=list)  # keys, since the state was saved
    inherited: str | None = None  # the digest of the experiment that goes on unchanged

    @property
    def experiment(self) -> str:
        """A digest that is equal for runs which differ only in their seed."""
        return self.inherited or flat.digest(flat.identity(self.settings), self.history)

    def continue_from(self, resume: Resume, options: Options, notes: list[str]) -> None:
        """Refuses any change but that of the schedule, unless the user named the state."""
        before = resume.own["settings"]
        old = before
        new = _with_comparable_start(self.settings, before, resume)
        # The run has started, whatever the file names now.
        self.settings = _with_start_of(self.settings, before)
        if None not in (resume.own["seed"], options.manual_seed):
            old = old | {_SEED: resume.own["seed"]}
            new = new | {_SEED: options.manual_seed}
        self.changed = flat.changed_keys(old, new)
        scores_matter = follows_validation(options)
        shaping = [key for key in self.changed if scores_matter or not flat.is_for_validation(key)]
        edits = {key: _describe(key, old, new) for key in shaping}
        refused = dict.fromkeys(
            line
            for key, line in edits.items()
            if not (
                _MAY_CHANGE.fullmatch(key) or _is_in_a_later_stage(key, resume.iteration, old, new)
            )
        )
        if refused and not resume.named:
            raise UserError(
                f"--auto_resume would go on from {resume.path}, which was trained with other "
                + "\n  ".join(["settings:", *refused])
                + "\nUndo that, or change `name` to start afresh. To go on from those weights as a "
                "new experiment, name the state as path.resume_state."
            )
        self.history = list(resume.own["history"])
        if edits:  # so that `report` never averages it with an unedited run
            self.history.append([resume.iteration, flat.identity(before)])
            described = " ".join(dict.fromkeys(edits.values()))
            notes.append(f"From here on, this is a new experiment. {described}")
        else:
            self.inherited = resume.own["experiment"]
        metrics = options.val.metrics
        resume.own["best"] = {  # BasicSR needs all of a set's best scores, or none
            name: {metric: scores[metric] for metric in metrics}
            for name, scores in resume.own["best"].items()
            if all(self.is_comparable(scores.get(m, {}), name, m, options) for m in metrics)
        }

    def is_comparable(self, best: dict[str, Any], name: str, metric: str, options: Options) -> bool:
        """Whether a best score from before the resume measures what that metric now does."""
        keys = [key for key, section in options.scored_sets.items() if section.name == name]
        if not keys or best.get("better") != options.val.metrics[metric].better:
            return False
        prefixes = (f"datasets.{keys[0]}.", f"val.metrics.{metric}.", "val.self_ensemble")
        return not any(key.startswith(prefixes) for key in self.changed)


def _with_start_of(settings: Settings, other: Settings) -> Settings:
    kept = {key: value for key, value in settings.items() if not key.startswith(STARTING)}
    return kept | {key: value for key, value in other.items() if key.startswith(STARTING)}


def _with_comparable_start(now: Settings, before: Settings, resume: Resume) -> Settings:
    """Returns `now`, with the recorded starting weights in place of those that cannot differ.

    A resumed run does not read them. So the file may drop their key, or name a file that is gone.
    """
    settings = _with_start_of(now, before)
    if resume.named or resume.own["origin"]:  # it started from a state
        return settings
    for key in now:
        is_new = key == FIRST_WEIGHTS and key not in before
        if key.startswith(STARTING) and (is_new or key + CONTENT in before):
            settings[key] = now[key]
            settings.pop(key + CONTENT, None)
            if key + CONTENT in now:
                settings[key + CONTENT] = now[key + CONTENT]
    return settings


def _is_in_a_later_stage(key: str, done: int, *versions: Settings) -> bool:
    stage = re.match(r"train\.stages\.\d+\.", key)
    return bool(stage and all(v.get(f"{stage[0]}after_iter", done) >= done for v in versions))


def _describe(key: str, before: Settings, now: Settings) -> str:
    if key == CODE:
        return "The code of your classes has changed."
    if key.endswith((f".{IMAGES}", f".{FILES}{CONTENT}")):
        return f"The images of {key.removesuffix(CONTENT).rpartition('.')[0]} have changed."
    if key.endswith(CONTENT):
        return f"{key.removesuffix(CONTENT)} holds other weights than it did."
    old, new = (each.get(key, "the default") for each in (before, now))
    return f"{key.capitalize() if key in (BATCH, DRAWS) else key} was {old} and is now {new}."
