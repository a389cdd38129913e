"""A URL's file. A copy in the cache serves while the server confirms it, or cannot be reached."""

import hashlib
import re
import shutil
from pathlib import Path

from flax_transformer.data import cache
from flax_transformer.data.progress import progress
from flax_transformer.data.readers.text import File
from flax_transformer.data.readers.urls import HIDDEN, without_secrets
from flax_transformer.errors import InputError, note, warn

BUSY = [408, 429, 500, 502, 503, 504]


def download(url: str) -> File:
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
