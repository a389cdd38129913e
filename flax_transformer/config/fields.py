"""How a setting is declared, with its default, range and help, and how its value is checked."""

import math
from collections.abc import Collection, Mapping
from dataclasses import field, fields
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from flax_transformer.errors import InputError

POSITIVE = math.ulp(0)  # the least number above 0


def setting(default: Any, help: str, *, least: float = 1, below: float = math.inf) -> Any:
    """A field that users may set. A number must lie in [least, below)."""
    return field(default=default, metadata={"help": help, "least": least, "below": below})


def size(default: int | None, help: str) -> Any:
    return setting(default, help, below=2**31)


def fraction(default: float | None, help: str) -> Any:
    return setting(default, help, least=0, below=1)


def for_each_corpus(metavar: str, help: str, *, least: float = 1) -> Any:
    """A list, with one entry for every --data."""
    return field(default=None, metadata={"help": help, "least": least, "metavar": metavar})


def option(metavar: str, help: str) -> Any:
    """A field for an option that is not a setting of the run. With no `metavar`, it is a flag."""
    return field(default=None, metadata={"help": help, "metavar": metavar})


def settings_of(config: type, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The entries of `settings` that are fields of the class `config`."""
    return {each.name: settings[each.name] for each in fields(config) if each.name in settings}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def check_fields(config: Any, names: Collection[str] | None = None) -> None:
    """Check the fields of a frozen dataclass, or those named, and give them plain Python types."""
    for each in fields(config):
        if names is None or each.name in names:
            value = checked_value(each, getattr(config, each.name))
            object.__setattr__(config, each.name, value)


def checked_value(declared: Any, value: Any, where: str = "", kinds: tuple = ()) -> Any:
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
        least, below = declared.metadata.get("least", 0), declared.metadata.get("below", math.inf)
        number, wanted = (Integral, "a whole number") if int in kinds else (Real, "a number")
        valid = isinstance(value, number) and not isinstance(value, bool) and least <= value < below
        wanted += " above 0" if least == POSITIVE else f" of at least {least}"
        wanted += f" and below {below}" if below < math.inf else ""
    if not valid:
        name = f"{declared.name} ({flag(declared.name)})" if declared.metadata else declared.name
        raise InputError(f"{name}{where} must be {wanted}, not {value!r}")
    return kinds[0](value) if isinstance(kinds[0], type) else value


def listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def check_at_most_one(config: Any, *names: str) -> None:
    given = [flag(name) for name in names if getattr(config, name) is not None]
    if len(given) > 1:
        raise InputError(f"give only one of {', '.join(given)}")
