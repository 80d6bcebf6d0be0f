"""The losses of a run, and the teachers that some of them learn from."""

from pathlib import Path

from torch import nn

from lmlt_arch.common.errors import UserError, error_context
from lmlt_arch.common.files import Names
from lmlt_arch.config.components import check_loss
from lmlt_arch.config.option_file import Options
from lmlt_arch.config.schema import CHECKED_MODELS, DEGRADED_SET, Loss
from lmlt_arch.engine.geometry import Geometry, geometry_of
from lmlt_arch.weights.rebuilding import rebuild

# The single keys, with the names that they are logged under.
SINGLE = {"pixel_opt": ["l_pix"], "fft_opt": ["l_freq"], "perceptual_opt": ["l_percep", "l_style"]}


def loss_arguments(entry: Options) -> Options:
    """An entry of `train.losses`, as `build_loss` takes it."""
    return {k: v for k, v in entry.items() if k == "type" or k not in Loss.model_fields}


def logged_names(train: Options) -> list[str]:
    """For each of `train.losses`. BasicSR draws a name that starts with l_ among the losses."""
    names, entries = Names(), train["losses"] or []
    for key, logged in SINGLE.items():
        for name in logged if train[key] else ():
            names.claim(name)
    given = [e["name"] and f"l_{e['name'].removeprefix('l_')}" for e in entries]
    for index, name in enumerate(given):
        if name and names.claim(name) != name:
            raise UserError(f"train.losses.{index}.name: another loss is logged as {name}.")
    return [
        name or names.claim(f"l_{entry['type'].lower().removesuffix('loss').rstrip('_')}")
        for name, entry in zip(given, entries, strict=True)
    ]


def teacher_of(entry: Options) -> nn.Module:
    source = entry["teacher"]
    in_options = Path(source).suffix.lower() in (".yml", ".yaml")
    return (rebuild(None, source) if in_options else rebuild(source)).network


def check_losses(opt: Options, student: Geometry | None) -> None:
    train = opt["train"]
    for key in SINGLE:
        if train[key]:
            check_loss(train[key], f"train.{key}")
    logged_names(train)
    for index, entry in enumerate(train["losses"] or ()):
        where, arguments = f"train.losses.{index}", loss_arguments(entry)
        check_loss(arguments, where)
        entry |= arguments
        if entry["teacher"]:
            with error_context(f"{where}.teacher"):
                _check_teacher(geometry_of(teacher_of(entry)), student)
    if train["teacher_input"] and not any(entry["teacher"] for entry in train["losses"] or ()):
        raise UserError("train.teacher_input: no entry of train.losses has a teacher.")
    if train["teacher_input"] and opt["datasets"]["train"]["type"] != DEGRADED_SET:
        raise UserError(f"train.teacher_input: only a {DEGRADED_SET} knows the clean input.")
    if opt["model_type"] in CHECKED_MODELS and not any(train[key] for key in (*SINGLE, "losses")):
        raise UserError(f"train: there is no loss. Set one of {', '.join(SINGLE)}, losses.")


def _check_teacher(teacher: Geometry, student: Geometry | None) -> None:
    if student and teacher[:2] != student[:2]:
        raise UserError(
            f"It enlarges {teacher.channels} channels by {teacher.scale}, "
            f"and network_g {student.channels} by {student.scale}."
        )
