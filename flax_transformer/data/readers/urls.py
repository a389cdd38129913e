"""A URL may hold a password or a token, which must reach no message, record or cache file."""

import re

HIDDEN = "***"
# A password that was typed without escapes may hold a slash, but `host:8080/` is no password.
_USER_INFO = re.compile(r"(?<=://)(?:(?![^/@]*:\d+[/?])[^/?@:]*:(?:(?!://).)*?)?[^/?]*@")
_QUERY = re.compile(r"(://[^?]*?\?)(?:(?!,\s*\w+://)[^#])+")


def is_url(name: str) -> bool:
    return re.match("https?://", name, re.IGNORECASE) is not None


def without_secrets(source: str) -> str:
    """SRC with the user name, password and query of each URL in it shown as `***`."""
    return _QUERY.sub(rf"\1{HIDDEN}", _USER_INFO.sub(f"{HIDDEN}@", source))


def lacks_secrets(source: str) -> bool:
    """Whether `without_secrets` has removed something from this SRC."""
    return "://" in source and (f"://{HIDDEN}@" in source or f"?{HIDDEN}" in source)
