"""A run's folder: holding it, and moving aside what a run would mix with its own."""

import re
from contextlib import ExitStack
from itertools import count
from pathlib import Path

from basicsr.utils import get_time_str

from lmlt_arch.common.errors import UserError
from lmlt_arch.common.files import PARTIAL_PREFIX
from lmlt_arch.common.locks import LOCK_NAME, held
from lmlt_arch.training.plan import Plan
from lmlt_arch.weights.checkpoints import read_file

_SUBFOLDERS = ("models", "training_states", "visualization")


def take_home(plan: Plan, cleanup: ExitStack) -> None:
    home = plan.home
    with ExitStack() as old:
        old.enter_context(held(home))
        if plan.continues_at_home or {path.name for path in home.iterdir()} == {LOCK_NAME}:
            cleanup.enter_context(old.pop_all())
        else:
            (archive(home) / LOCK_NAME).unlink(missing_ok=True)
            cleanup.enter_context(held(home))
    for key in _SUBFOLDERS:
        if key in plan.opt["path"]:
            Path(plan.opt["path"][key]).mkdir(exist_ok=True)
    for leftover in home.glob(f"*/{PARTIAL_PREFIX}*"):  # of a kill during a save
        leftover.unlink()
    if plan.abandons and plan.resume:
        _set_aside_later_steps(home, plan.steps_taken)
    if plan.continues_at_home:
        _set_aside_an_outdated_best(plan)


def _set_aside_an_outdated_best(plan: Plan) -> None:
    """Its score would otherwise compete with those of another validation set or metric."""
    opt, file = plan.opt, plan.home / "models" / "net_g_best.pth"
    names = [section["name"] for key, section in opt["datasets"].items() if key != "train"]
    if not (plan.continuity and names and opt["val"]["metrics"]):
        return
    try:
        best = read_file(file).get("best", {})
    except UserError:  # there is none, or it is corrupt
        return
    first = names[0], next(iter(opt["val"]["metrics"]))
    is_of_first = (best.get("dataset"), best.get("metric")) == first
    if not (is_of_first and plan.continuity.compares(best, *first, opt)):
        target = file.rename(_dated(file.with_name("net_g_best_archived"), ".pth"))
        plan.notes.append(
            "The validation has changed, so the best score starts anew. "
            f"The best weights so far are now {target.name}."
        )


def archive(folder: Path) -> Path:
    target = _dated(folder.with_name(f"{folder.name}_archived"))
    print(f"Path already exists. Rename it to {target}", flush=True)
    return folder.rename(target)


def _dated(path: Path, suffix: str = "") -> Path:
    stem = f"{path.name}_{get_time_str()}"
    names = (stem + suffix if n == 1 else f"{stem}_{n}{suffix}" for n in count(1))
    return next(place for place in map(path.with_name, names) if not place.exists())


def _set_aside_later_steps(home: Path, step: int) -> None:
    """Otherwise --auto_resume would find them, and the new ones would overwrite them."""
    target = _dated(home / "abandoned")
    for folder in ("training_states", "models"):  # so that a state never lacks its weights
        (target / folder).mkdir(parents=True)
        for path in list((home / folder).iterdir()):
            if _is_later(path, step):
                path.rename(target / folder / path.name)


def _is_later(path: Path, step: int) -> bool:
    found = re.fullmatch(r"(?:net_.+_)?([0-9]+|latest|best)\.(?:pth|state)", path.name)
    if not found or found[1].isdigit():
        return bool(found and int(found[1]) > step)
    try:
        return found[1] == "latest" or read_file(path).get("best", {}).get("iter", 0) > step
    except UserError:
        return False
