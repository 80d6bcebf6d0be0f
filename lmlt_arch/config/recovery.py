"""Validates an option file as far as it can, so that its other faults are found in the same run."""

from copy import deepcopy
from typing import Any

from lmlt_arch.config.faults import Faults
from lmlt_arch.config.option_file import Values
from lmlt_arch.config.schema import Options, validate
from lmlt_arch.config.sections import InvalidKeys


def without_invalid_keys(written: Values, faults: Faults) -> tuple[Values, Options]:
    """Notes the keys that are unknown or wrong, and returns the rest, as written and as validated.

    If the rest cannot stand without them, this raises the faults instead.
    """
    try:
        return written, validate(Options, written)
    except InvalidKeys as error:
        invalid = error
    faults.add(*invalid.messages)
    if invalid.unknown:
        advice = f"To leave out keys that only a fork reads, add: {_ignore_flag(invalid)}"
        faults.add(advice)
    rest = deepcopy(written)
    if not all(_drop(rest, place, invalid.unknown) for place in invalid.places):
        faults.raise_any()
    try:
        options = validate(Options, rest)
    except InvalidKeys:
        faults.raise_any()
    faults.dropped_keys |= {str(place[-1]) for place in invalid.places} | invalid.meant
    return rest, options


def _ignore_flag(invalid: InvalidKeys) -> str:
    return f"--ignore {' '.join(invalid.unknown)}" if invalid.unknown else ""


def plain_model_advice(written: Values) -> str:
    """Returns the flags with which `SRModel` would take the file."""
    flags = "--force_yml model_type=SRModel"
    try:
        validate(Options, written | {"model_type": "SRModel"})
    except InvalidKeys as error:
        flags += f" {_ignore_flag(error)}"
    return f"To test with SRModel in its place, add: {flags.strip()}"


def _drop(section: Any, place: tuple[Any, ...], unknown: list[str]) -> bool:
    """Removes a key. Returns whether it was there, and the other keys mean the same without it."""
    for key in place[:-1]:
        section = section.get(key) if isinstance(section, dict) else None
    if not (place and isinstance(section, dict) and place[-1] in section):
        return False
    value = section.pop(place[-1])
    decides_others = place[-1] in ("type", "model_type") or isinstance(value, dict)
    return place[-1] in unknown or not decides_others
