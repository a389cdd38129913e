"""How a setting is declared, with its default, range and help, and how its value is checked."""

import math
from collections.abc import Mapping
from dataclasses import Field, field, fields, is_dataclass
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from flax_transformer.errors import InputError

POSITIVE = math.ulp(0)  # the least number above 0


def setting(default: Any, help: str, **limits: float) -> Any:
    """A field that users may set. A number's limits are `least` (by default 1), `below`, `most`."""
    return field(default=default, metadata={"help": help, "least": 1, **limits})


def size(default: int | None, help: str) -> Any:
    return setting(default, help, below=2**31)


def fraction(default: float | None, help: str) -> Any:
    return setting(default, help, least=0, below=1)


def option(metavar: str, help: str, **limits: float) -> Any:
    """A field with no default, whose value `--help` calls `metavar`. With none, it is a flag."""
    return field(default=None, metadata={"help": help, "metavar": metavar, **limits})


def settings_of(config: type, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The entries of `settings` that are fields of the class `config`."""
    return {each.name: settings[each.name] for each in fields(config) if each.name in settings}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def check_fields(config: Any) -> None:
    """Check the fields of a frozen dataclass, and give their values plain Python types."""
    for each in fields(config):
        value = getattr(config, each.name)
        if not is_dataclass(value):  # which has checked its own
            object.__setattr__(config, each.name, checked_value(each, value))


def checked_value(declared: Field, value: Any, where: str = "", kinds: tuple = ()) -> Any:
    """`value` as a plain Python value of the declared type, or an error that names the setting."""
    kinds = kinds or get_args(declared.type) or (declared.type,)
    if value is None and type(None) in kinds:
        return None
    if get_origin(kinds[0]) is list:
        return [checked_value(declared, it, where, get_args(kinds[0])) for it in listed(value)]
    if get_origin(declared.type) is Literal:
        valid, wanted = value in kinds, "one of " + ", ".join(kinds)
    elif bool in kinds:
        valid, wanted = isinstance(value, bool), "true or false"
    elif str in kinds:
        valid, wanted = isinstance(value, str | Path), "text"
    else:
        valid, wanted = _check_number(value, int in kinds, declared.metadata)
    if not valid:
        name = f"{declared.name} ({flag(declared.name)})" if declared.metadata else declared.name
        raise InputError(f"{name}{where} must be {wanted}, not {value!r}")
    return kinds[0](value) if isinstance(kinds[0], type) else value


def _check_number(value: Any, is_whole: bool, limits: Mapping[str, Any]) -> tuple[bool, str]:
    """Whether `value` is a number within the limits, and those limits in words."""
    least = limits.get("least", 0)
    below, most = limits.get("below", math.inf), limits.get("most", math.inf)
    kind, wanted = (Integral, "a whole number") if is_whole else (Real, "a number")
    wanted += " above 0" if least == POSITIVE else f" of at least {least}"
    if below < math.inf:
        wanted += f" and below {below}"
    if most < math.inf:
        wanted += f" and at most {most:g}"
    is_number = isinstance(value, kind) and not isinstance(value, bool)
    return is_number and least <= value < below and value <= most, wanted


def listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]
