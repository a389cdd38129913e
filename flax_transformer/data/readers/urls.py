"""A URL may hold a password or a token, which must reach no message, record or cache file."""

import re

HIDDEN = "***"
_AFTER_SCHEME = re.compile(r"(?<=://)(?:(?!,\s*\w+://).)+", re.DOTALL)


def is_url(name: str) -> bool:
    return re.match("https?://", name, re.IGNORECASE) is not None


def without_secrets(source: str) -> str:
    """SRC with the user name, password and query of each URL in it shown as `***`."""
    return _AFTER_SCHEME.sub(lambda found: _hidden(found[0]), source)


def _hidden(address: str) -> str:
    """A password typed without escapes may hold anything, so all up to the last @ may be one."""
    if "@" in address and re.match(r"[^/?]*[:@]", address):
        before, _, after = address.rpartition("@")
        address = f"{HIDDEN}@{HIDDEN if '?' in before else after}"  # that @ may be in a query
    return re.sub(r"\?[^#]+", f"?{HIDDEN}", address)


def lacks_secrets(source: str) -> bool:
    """Whether `without_secrets` has removed something from this SRC."""
    return "://" in source and (f"://{HIDDEN}@" in source or f"?{HIDDEN}" in source)
