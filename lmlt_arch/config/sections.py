"""How a section of an option file treats its keys, and how its faults are reported."""

import reprlib
from typing import Any

from pydantic import (
    BaseModel,
    ConfigDict,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    model_validator,
)

from lmlt_arch.common.errors import suggestion

STRICT = ConfigDict(strict=True, allow_inf_nan=False)
MAX_FAULTS = 50  # that one message lists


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
        data = cls.expanded({} if data is None else data, bool(info.context))
        if not isinstance(data, dict):
            return handler(data)
        known = [field.alias or name for name, field in cls.model_fields.items()]
        others = {key: value for key, value in data.items() if key not in known}
        given = {key: data[key] for key in known if data.get(key) is not None}
        if cls.accepts_any_key(given, bool(info.context)):
            return handler(given | others)
        unknown = [key for key, value in others.items() if value is not None]
        errors = [ValueError(f"unknown key {key}. {suggestion(key, known)}") for key in unknown]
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


def explain(error: ValidationError, prefix: str = "") -> str:
    """Rewrites pydantic's report as one line for each wrong key."""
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
    return "\n".join(list(lines.values())[:MAX_FAULTS])
