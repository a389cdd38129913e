"""A request's parameters, which come as JSON, as a form or in the URL."""

import json
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple, Self
from urllib.parse import parse_qsl

from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.requests import Request

from flax_transformer.errors import InputError

MOST_CHARACTERS, MOST_TEXTS = 100_000, 2000  # in one request


class Upload(NamedTuple):
    name: str
    content: bytes


class Parameters(dict[str, Any]):
    @classmethod
    async def of(cls, request: Request) -> Self:
        found = _form(request.query_params.multi_items())
        content_type = request.headers.get("content-type", "").lower()
        if content_type.startswith("multipart/"):
            async with request.form(max_part_size=2**31) as form:  # which then deletes its files
                found |= _form(form.multi_items())
                if isinstance(file := form.get("file"), UploadFile) and file.filename:
                    found["file"] = Upload(file.filename.replace("\\", "/"), await file.read())
        elif "json" in content_type:
            found |= _json_object(await request.body())
        else:
            found |= _url_decoded(await request.body())
        return cls(found)

    def text(self, name: str, default: str | None = None) -> str:
        if not (value := self.get(name) or default):
            raise InputError(f"Invalid request: missing {name} parameter")
        return _checked(value, name)

    def texts(self) -> list[str]:
        """Those of `q`, which is one text or a list."""
        q = self.get("q")
        texts = [_checked(it, "q") for it in q] if q and isinstance(q, list) else [self.text("q")]
        for size, limit in (len(texts), MOST_TEXTS), (sum(map(len, texts)), MOST_CHARACTERS):
            if size > limit:
                problem = f"Invalid request: request ({size}) exceeds text limit ({limit})"
                raise HTTPException(413, problem)
        return texts


def _form(items: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """A name that comes more than once gives a list."""
    values = defaultdict(list)
    for name, value in items:
        values[name].append(value)
    return {name: its if len(its) > 1 else its[0] for name, its in values.items()}


def _url_decoded(body: bytes) -> dict[str, Any]:
    """`curl -d` sends UTF-8 unescaped, which Starlette would read as Latin-1."""
    try:
        return _form(parse_qsl(body.decode(), keep_blank_values=True, errors="strict"))
    except UnicodeError:
        raise InputError("Invalid request: the form is not UTF-8; send it as UTF-8") from None


def _json_object(body: bytes) -> dict[str, Any]:
    try:
        found = json.loads(body)
    except (ValueError, RecursionError):
        found = None
    if not isinstance(found, dict):
        raise InputError("Invalid JSON format")
    return found


def _checked(value: Any, name: str) -> str:
    """JSON can spell half of a surrogate pair, which is no character."""
    if not isinstance(value, str) or value.encode(errors="ignore").decode() != value:
        raise InputError(f"Invalid request: {name} parameter is not text")
    return value
