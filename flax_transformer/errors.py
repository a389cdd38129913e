"""The error that users can mend, and the check for optional packages."""

from importlib.util import find_spec


class InputError(ValueError):
    """Bad input or usage. The message gives the cause and the remedy."""


def require(package: str, purpose: str, extra: str | None = None) -> None:
    """Raise an error that says what to install, unless `package` is there."""
    try:
        found = find_spec(package) is not None
    except (ImportError, ValueError):
        found = False
    if not found:
        target = f'".[{extra}]"' if extra else package
        raise InputError(f"{purpose} needs {package}, which is missing; run: pip install {target}")
