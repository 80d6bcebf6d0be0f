"""How a section of an option file treats its keys, and how its faults are reported."""

import difflib
import reprlib
from typing import Any, NamedTuple

from pydantic import (
    BaseModel,
    ConfigDict,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    model_validator,
)

from lmlt_arch.common.errors import suggestion
from lmlt_arch.config.faults import SeveralFaults

STRICT = ConfigDict(strict=True, allow_inf_nan=False)


class Context(NamedTuple):
    """What a section has to know of the rest of its file."""

    model_is_known: bool = False
    ignored_keys: tuple[object, ...] = ()


class UnknownKey(ValueError):
    def __init__(self, key: str, known: list[str]) -> None:
        super().__init__(f"unknown key {key}. {suggestion(key, known)}")
        self.key = key
        self.meant = difflib.get_close_matches(key, known, n=1, cutoff=0.8)


class OpenSection(BaseModel):
    """A section that keeps the keys which it does not know."""

    model_config = ConfigDict(**STRICT, extra="allow", protected_namespaces=())

    @property
    def extra(self) -> dict[str, Any]:
        return self.model_extra or {}


class Section(OpenSection):
    """A section that refuses unknown keys, and suggests the closest known one."""

    @classmethod
    def accepts_any_key(cls, data: dict[str, Any], model_is_known: bool) -> bool:
        return False

    @classmethod
    def expanded(cls, data: Any, model_is_known: bool) -> Any:
        """Rewrites a short or older form of the section, before its keys are checked."""
        return data

    @model_validator(mode="wrap")
    @classmethod
    def _check_keys(
        cls, data: Any, handler: ValidatorFunctionWrapHandler, info: ValidationInfo
    ) -> Any:
        """Takes a key that is set to ~ for absent, and reports all unknown keys together."""
        model_is_known, ignored = info.context or Context()
        data = cls.expanded({} if data is None else data, model_is_known)
        if not isinstance(data, dict):
            return handler(data)
        known = [field.alias or name for name, field in cls.model_fields.items()]
        others = {key: value for key, value in data.items() if key not in known}
        given = {key: data[key] for key in known if data.get(key) is not None}
        if cls.accepts_any_key(given, model_is_known):
            return handler(given | others)
        unknown = [key for key, value in others.items() if value is not None]
        errors = [UnknownKey(key, known) for key in unknown if key not in ignored]
        faults: list[Any] = [
            {"type": "value_error", "loc": (), "input": data, "ctx": {"error": error}}
            for error in errors
        ]
        try:
            section = handler(given)
        except ValidationError as error:
            faults += error.errors()
        if faults:
            raise ValidationError.from_exception_data(cls.__name__, faults)
        return section


class ModelSection(Section):
    """A section in which other people's models may have keys of their own."""

    @classmethod
    def accepts_any_key(cls, data: dict[str, Any], model_is_known: bool) -> bool:
        return not model_is_known


class InvalidKeys(SeveralFaults):
    """Pydantic's report, as one line for each wrong key."""

    def __init__(self, error: ValidationError, prefix: str = "") -> None:
        super().__init__(_lines(error, prefix))
        self.places: list[tuple[Any, ...]] = []  # of each fault, from the top of the file
        self.unknown: list[str] = []  # keys that look like no known one
        self.meant: set[str] = set()  # known keys that seem to be mistyped
        for fault in error.errors():
            cause = fault.get("ctx", {}).get("error")
            if not isinstance(cause, UnknownKey):
                self.places.append(fault["loc"])
                continue
            self.places.append((*fault["loc"], cause.key))
            self.meant.update(cause.meant)
            if not cause.meant and cause.key not in self.unknown:
                self.unknown.append(cause.key)


def _lines(error: ValidationError, prefix: str) -> list[str]:
    lines: dict[tuple[str, str], str] = {}
    for fault in error.errors():
        # A union adds the name of each alternative to the location.
        keys = [str(key) for key in fault["loc"] if "[" not in str(key)]
        if fault["type"] == "value_error":
            text = fault["msg"].removeprefix("Value error, ")
        elif fault["type"] == "missing":
            text = "this key is required."
        else:
            is_section = fault["type"] == "model_type"
            wanted = "should be a section of keys" if is_section else fault["msg"]
            text = f"{wanted.removeprefix('Input ')}, not {reprlib.repr(fault['input'])}."
            if fault["type"] == "string_type" and fault["input"] is not None:
                text += " Put it in quotes."
        where = ".".join(filter(None, [prefix, *keys])) or "top level"
        own = text if fault["type"] == "value_error" else ""  # a section may have several
        lines.setdefault((where, own), f"{where}: {text}")
    return list(lines.values())
