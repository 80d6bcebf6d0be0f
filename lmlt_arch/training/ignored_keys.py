"""Keys that a model would ignore. The class that owns its training step decides, not its name."""

import inspect
from collections.abc import Iterable
from types import CodeType

from lmlt_arch.common.errors import UserError, suggestion
from lmlt_arch.config.option_file import Options
from lmlt_arch.config.schema import Train, Validation
from lmlt_arch.models.assembly import model_class
from lmlt_arch.models.base_model import SafeModel
from lmlt_arch.models.sr_model import TunedSRModel, defines_our_step

_STEP = "optimize_parameters"
# What our step honours, each with the attributes through which another step may do so.
_STEP_KEYS: dict[str, set[str]] = {
    "fft_opt": {"cri_fft"},
    "ema_decay": {"model_ema", "net_g_ema"},
    **{key: set() for key in ("losses", "grad_clip", "precision", "compile", "kernel")},
    "micro_batch_size": set(),
}


def refuse_ignored_keys(opt: Options, took_our_step: bool | None = None) -> None:
    """Before a trial step has shown it, a step that names its parent's may be taking ours."""
    kind = model_class(opt["model_type"])
    if (opt["val"] or {}).get("self_ensemble") and not issubclass(kind, TunedSRModel):
        raise UserError(f"val.self_ensemble: {kind.__name__} would ignore this key.")
    owners = _owners(kind)
    may_take_ours = defines_our_step(owners[-1]) if took_our_step is None else took_our_step
    if not opt["is_train"] or may_take_ours:
        return
    words = _words(owner for owner in owners if not defines_our_step(owner))
    for key, attributes in _STEP_KEYS.items():
        is_set = opt["train"][key] not in (Train.model_fields[key].default, False, [])
        if is_set and not words & {key, *attributes}:
            owner = next(base for base in kind.__mro__ if _STEP in vars(base))
            raise UserError(
                f"train.{key}: {opt['model_type']} would ignore this key, since {owner.__name__} "
                f"has a step of its own. Remove the key, or have that call super().{_STEP}."
            )


def unread_keys(opt: Options) -> list[str]:
    """Warnings. Another model may have keys of its own, so a slip of the pen is not refused."""
    kind = model_class(opt["model_type"])
    words = _words(kind.__mro__)
    return [
        f"{section}.{key}: the code of {kind.__name__} does not name this key. "
        + suggestion(key, schema.model_fields)
        for section, schema in (("train", Train), ("val", Validation))
        for key in opt[section] or ()
        if key not in schema.model_fields and key not in words
    ]


def _owners(kind: type[SafeModel]) -> list[type]:
    """Its classes, down to the last whose step is reached."""
    owners = []
    for base in kind.__mro__:
        owners.append(base)
        if defines_our_step(base) or (_STEP in vars(base) and _STEP not in _words([base])):
            break
    return owners


def _words(classes: Iterable[type]) -> set[object]:
    """The attributes and strings that their methods mention."""
    members = (member for base in classes for member in vars(base).values())
    functions = (inspect.unwrap(getattr(member, "fget", member)) for member in members)
    parts: list[object] = [getattr(function, "__code__", None) for function in functions]
    for part in parts:
        if isinstance(part, CodeType):
            parts += [*part.co_names, *part.co_consts]
        elif isinstance(part, tuple | frozenset):
            parts += part
    return {part for part in parts if isinstance(part, str)}
