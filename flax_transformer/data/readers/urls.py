"""A URL's file, and the password or token in a URL, which must reach no message, record or file."""

import hashlib
import re
import shutil
from pathlib import Path

from flax_transformer.data import cache
from flax_transformer.data.progress import progress
from flax_transformer.data.readers.text import File
from flax_transformer.errors import InputError, note, warn

BUSY = [408, 429, 500, 502, 503, 504]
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


def download(url: str) -> File:
    """A copy in the cache serves while the server confirms it, or cannot be reached."""
    from requests import RequestException

    name = without_secrets(url).partition("?")[0]
    key = hashlib.sha256(url.encode(errors="replace")).hexdigest()[:32]
    copies = cache.entries("downloads", key)
    try:
        folder = _fetch(url, name, key, copies[0] if copies else None)
    except RequestException as error:
        is_refused = error.response is not None and error.response.status_code not in BUSY
        problem = f"cannot download {name}: {_cause(error)}"
        if is_refused or not copies:
            # The library's own error quotes the whole URL, so it stays out of any traceback.
            raise InputError(f"{problem}; check the address and the connection") from None
        warn(f"{problem}; using the copy that was downloaded before")
        folder = copies[0]
    for outdated in set(copies) - {folder}:
        shutil.rmtree(outdated, ignore_errors=True)
    return File(folder / "file", name)


def _fetch(url: str, name: str, key: str, copy: Path | None) -> Path:
    """Only an ETag confirms a copy, since a file can change and keep its date."""
    from requests import Session
    from requests.adapters import HTTPAdapter, Retry

    retry = Retry(4, status_forcelist=BUSY, backoff_factor=0.5, raise_on_status=False)
    retry.respect_retry_after_header = False
    with Session() as session, cache.scratch() as folder:
        session.adapters.update(dict.fromkeys(session.adapters, HTTPAdapter(max_retries=retry)))
        session.headers["User-Agent"] = "flax-transformer"  # some corpus sites refuse a library's
        if copy and (etag := (copy / "etag").read_text("utf-8")):
            session.headers["If-None-Match"] = etag
        response = session.get(url, stream=True, timeout=30)
        response.raise_for_status()
        if copy and response.status_code == 304:
            return copy
        note(f"downloading {name}")
        with (
            (folder / "file").open("wb") as file,
            progress("downloading", response.raw.length_remaining, "bytes") as advance,
        ):
            for block in response.iter_content(2**16):
                advance(file.write(block))
        _refuse_web_page(File(folder / "file", name), response.headers.get("Content-Type", ""))
        (folder / "etag").write_text(response.headers.get("ETag", ""), "utf-8")
        return cache.publish(folder, "downloads", f"{key}-{cache.folder_digest(folder)}")


def _refuse_web_page(file: File, content_type: str) -> None:
    top = file.head()[:4096].lstrip(b"\xef\xbb\xbf \t\r\n").lower()
    is_html = "html" in content_type or re.search(b"<h(tml|ead)", top)
    if not top or (top.startswith(b"<") and is_html and b"<tmx" not in top):
        raise InputError(f"{file.name} gave a web page or nothing; find the file's own address")


def _cause(error: BaseException) -> str:
    """What went wrong, in words that quote no secret of the URL."""
    if (response := getattr(error, "response", None)) is not None:
        return f"the server answers {response.status_code}"
    if isinstance(error, ValueError):
        return "it is no valid URL (in a password, write / as %2F, ? as %3F and # as %23)"
    while error.__context__:
        error = error.__context__
    return re.sub(r"\?\S+", f"?{HIDDEN}", without_secrets(str(error)))
