"""LibreTranslate's routes, with its parameters and its form of answers and errors."""

import asyncio
import json
import secrets
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager
from functools import cache, lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, quote

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.routing import Route

from flax_transformer.api import explain
from flax_transformer.config import BEAM
from flax_transformer.data.directions import Direction
from flax_transformer.errors import InputError
from flax_transformer.server.batching import Batcher
from flax_transformer.server.guard import Guard, error_response
from flax_transformer.server.languages import Languages, name_of
from flax_transformer.text.documents import SUFFIXES, Document, decode
from flax_transformer.text.glossary import Glossary, read_terms
from flax_transformer.translator import Translator
from flax_transformer.translator.pipeline import Pipeline

MOST_CHARACTERS = 100_000  # in the texts of one request
MOST_TEXTS = 2000
MOST_DOWNLOADS, DOWNLOAD_SECONDS = 64, 600
CERTAIN = 99  # percent
JAX_BATCH = 4  # sentences; each larger batch would be another program to compile

Fields = Mapping[str, Any]


class Server:
    def __init__(
        self, translator: Translator, languages: Languages, glossary: Path | None, key: str | None
    ) -> None:
        self.translator, self.languages, self.key = translator, languages, key
        self.is_run = hasattr(translator.engine, "params")
        self.downloads: dict[str, bytes] = {}
        # The file is read now, so that no client meets its faults, its name or a later version.
        compiled = cache(Glossary)
        glossaries = {
            direction: compiled(tuple(read_terms(glossary, direction)))
            for targets in languages.directions.values()
            for direction in targets.values()
            if glossary
        }

        @lru_cache(maxsize=64)
        def pipeline_for(options: tuple[Direction, int]) -> Pipeline:
            direction, n_best = options
            batch_size = JAX_BATCH if self.is_run else None
            directed = translator.directed(*direction)
            terms = glossaries.get(direction)
            return directed.pipeline(n_best=n_best, glossary=terms, batch_size=batch_size)

        self.pipeline_for = pipeline_for
        # With a second thread, one batch's text is prepared while CTranslate2 searches another's.
        self.batcher = Batcher(pipeline_for, threads=1 if self.is_run else 2)
        self.source = next(iter(languages.directions))
        self.target = next(iter(languages.directions[self.source]))

    def warm_up(self) -> None:
        """JAX compiles a program for each shape of batch, so meet the usual ones now."""
        pipeline = self.pipeline_for((self.languages.directions[self.source][self.target], 1))
        for words in (2, 20, 40):
            for count in (1, JAX_BATCH):
                pipeline(["a " * words] * count)

    def app(self, local: bool) -> Starlette:
        routes = [
            Route("/", self.page),
            Route("/health", lambda request: JSONResponse({"status": "ok"})),
            Route("/languages", lambda request: JSONResponse(self.languages.listing())),
            Route("/frontend/settings", self.settings),
            Route("/translate", self.translate, methods=["POST"]),
            Route("/detect", self.detect, methods=["POST"]),
            Route("/translate_file", self.translate_file, methods=["POST"]),
            Route("/download_file/{name}", self.download_file),
            Route("/explain", self.explain, methods=["GET", "POST"]),
        ]
        middleware = [Middleware(Guard, local=local)]
        if not local:  # the key keeps strangers out, so other sites' pages may call it
            anyone: dict[str, Any] = {
                f"allow_{it}": ["*"] for it in ("origins", "methods", "headers")
            }
            middleware.insert(0, Middleware(CORSMiddleware, **anyone))
        handlers = dict.fromkeys([HTTPException, InputError, ClientDisconnect], _refusal)
        return Starlette(routes=routes, middleware=middleware, exception_handlers=handlers)

    async def page(self, request: Request) -> Response:
        return HTMLResponse(Path(__file__).with_name("page.html").read_bytes())

    async def settings(self, request: Request) -> Response:
        sides = {"source": self.source, "target": self.target}
        return JSONResponse(
            {
                "charLimit": MOST_CHARACTERS,
                "frontendTimeout": 500,
                "apiKeys": bool(self.key),
                "keyRequired": bool(self.key),
                "suggestions": False,
                "filesTranslation": True,
                "supportedFilesFormat": list(SUFFIXES),
                "language": {side: {"code": it, "name": name_of(it)} for side, it in sides.items()},
                "explain": self.is_run,
            }
        )

    async def translate(self, request: Request) -> Response:
        async with self._fields(request) as fields:
            texts = _texts(fields)
        format = _text(fields, "format", default="text")
        if format not in ("text", "html"):
            raise InputError(f"{format} format is not supported")
        try:
            alternatives = max(int(fields.get("alternatives") or 0), 0)
        except (ValueError, TypeError, OverflowError):
            raise InputError("Invalid request: alternatives parameter is not a number") from None

        documents = [Document(text, format) for text in texts]
        # A wider beam could change the best translation.
        ranked, detected = await self._translated(fields, documents, min(alternatives + 1, BEAM))
        columns: dict[str, list] = {"translatedText": [best for best, *_ in ranked]}
        if fields["source"] == "auto":
            columns["detectedLanguage"] = detected
        if alternatives:
            columns["alternatives"] = [others for _, *others in ranked]
        is_list = isinstance(fields["q"], list)
        return JSONResponse({name: it if is_list else it[0] for name, it in columns.items()})

    async def detect(self, request: Request) -> Response:
        async with self._fields(request) as fields:
            return JSONResponse(self.languages.detect(" ".join(_texts(fields))))

    async def translate_file(self, request: Request) -> Response:
        async with self._fields(request) as fields:
            if not getattr(file := fields.get("file"), "filename", None):
                raise InputError("Invalid request: missing file parameter")
            path, content = Path(file.filename.replace("\\", "/")), await file.read()  # type: ignore[union-attr]
        if not (format := SUFFIXES.get(path.suffix.lower())):
            known = " ".join(SUFFIXES)
            raise InputError(f"Invalid request: file format not supported; send one of {known}")
        try:
            document = await asyncio.to_thread(lambda: Document(decode(content, format), format))
        except InputError as error:
            raise InputError(f"Cannot translate {path.name}: {error}") from error
        ((text,),), _ = await self._translated(fields, [document], 1)

        target = self.languages.find(fields["target"])
        name = f"{secrets.token_urlsafe()}.{path.stem}_{target}{path.suffix}"
        if len(self.downloads) == MOST_DOWNLOADS:
            del self.downloads[next(iter(self.downloads))]
        self.downloads[name] = text.encode()
        asyncio.get_running_loop().call_later(DOWNLOAD_SECONDS, self.downloads.pop, name, None)
        return JSONResponse({"translatedFileUrl": f"{request.base_url}download_file/{quote(name)}"})

    async def download_file(self, request: Request) -> Response:
        if (name := request.path_params["name"]) not in self.downloads:
            raise HTTPException(404, "There is no such file, or it has expired; translate it again")
        # As an attachment, a translated page is saved and never runs as one of this server's.
        headers = {"Content-Disposition": _attachment(name.partition(".")[2])}
        return Response(self.downloads[name], 200, headers, "application/octet-stream")

    async def explain(self, request: Request) -> Response:
        async with self._fields(request) as fields:
            text = _text(fields, "q")
        if not self.is_run:
            raise HTTPException(404, "An export cannot explain itself; serve its run")
        direction, _ = self._direction(fields, text)
        directed = self.translator.directed(*direction) if direction else self.translator
        explanation = await self.batcher.call(explain, directed, text)
        return HTMLResponse(explanation._page)

    @asynccontextmanager
    async def _fields(self, request: Request) -> AsyncIterator[Fields]:
        """The parameters, from JSON, a form or the URL. An upload is deleted when this ends."""
        try:
            content_type = request.headers.get("content-type", "").lower()
            fields = _form(request.query_params.multi_items())
            if content_type.startswith("multipart/"):
                fields |= _form((await request.form(max_part_size=2**31)).multi_items())
            elif "json" in content_type:
                fields |= _json_object(await request.body())
            else:
                fields |= _form(_url_decoded(await request.body()))
            given = str(fields.get("api_key", "")).encode(errors="replace")
            if self.key and not secrets.compare_digest(given, self.key.encode()):
                raise HTTPException(403, "Invalid API key")
            yield fields
        finally:
            await request.close()

    def _direction(self, fields: Fields, text: str) -> tuple[Direction | None, dict]:
        """The direction, or None if the text is in the target's language, and what was detected."""
        source, directions = _text(fields, "source"), self.languages.directions
        target = self.languages.find(_text(fields, "target"))
        detected: dict[str, Any] = {}
        if source == "auto":
            ranked = self.languages.detect(text)
            usable = (
                it
                for it in ranked
                if target in directions.get(it["language"], ())
                or (it["language"] == target and it["confidence"] >= CERTAIN)
            )
            detected = next(usable, ranked[0])
            source = detected["language"]
        source = self.languages.find(source)
        direction = directions.get(source, {}).get(target)
        if direction is None and source != target:
            raise InputError(
                f"{name_of(target)} ({target}) is not available as a target language from "
                f"{name_of(source)} ({source})"
            )
        return direction, detected

    async def _translated(
        self, fields: Fields, documents: list[Document], n_best: int
    ) -> tuple[list[list[str]], list[dict]]:
        """Each document's distinct translations, best first, and its detected language."""

        def direction_of(document: Document) -> tuple[Direction | None, dict]:
            prose = (it for segment in document.segments for it in segment if isinstance(it, str))
            return self._direction(fields, " ".join(prose))

        if fields.get("source") == "auto":
            found = await asyncio.to_thread(list, map(direction_of, documents))
        else:
            found = [self._direction(fields, "")] * len(documents)
        segments: defaultdict[Direction, list] = defaultdict(list)
        for document, (direction, _) in zip(documents, found, strict=True):
            if direction is not None:
                segments[direction] += document.segments
        results = {
            direction: iter(await self.batcher.translate((direction, n_best), its))
            for direction, its in segments.items()
        }
        ranked = []
        for document, (direction, _) in zip(documents, found, strict=True):
            if direction is None:
                ranked.append([document.source])
                continue
            own = [next(results[direction]) for _ in document.segments]
            # A segment with fewer translations than the others repeats its last.
            texts = [document.write(it[: n + 1][-1].pieces for it in own) for n in range(n_best)]
            ranked.append(list(dict.fromkeys(texts)))
        return ranked, [detected for _, detected in found]


def _form(items: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """A name that comes more than once gives a list."""
    values = defaultdict(list)
    for name, value in items:
        values[name].append(value)
    return {name: its if len(its) > 1 else its[0] for name, its in values.items()}


def _url_decoded(body: bytes) -> list[tuple[str, str]]:
    """`curl -d` sends UTF-8 unescaped, which Starlette would read as Latin-1."""
    try:
        return parse_qsl(body.decode(), keep_blank_values=True, errors="strict")
    except UnicodeError:
        raise InputError("Invalid request: the form is not UTF-8; send it as UTF-8") from None


def _json_object(body: bytes) -> dict:
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        raise InputError("Invalid JSON format")
    return fields


def _text(fields: Fields, name: str, default: str | None = None) -> str:
    if not (value := fields.get(name) or default):
        raise InputError(f"Invalid request: missing {name} parameter")
    return _checked(value, name)


def _texts(fields: Fields) -> list[str]:
    q = fields.get("q")
    texts = [_checked(it, "q") for it in q] if q and isinstance(q, list) else [_text(fields, "q")]
    for size, limit in (len(texts), MOST_TEXTS), (sum(map(len, texts)), MOST_CHARACTERS):
        if size > limit:
            raise HTTPException(
                413, f"Invalid request: request ({size}) exceeds text limit ({limit})"
            )
    return texts


def _checked(value: Any, name: str) -> str:
    """JSON can spell half of a surrogate pair, which is no character."""
    if not isinstance(value, str) or value.encode(errors="ignore").decode() != value:
        raise InputError(f"Invalid request: {name} parameter is not text")
    return value


def _attachment(name: str) -> str:
    encoded = quote(name)
    return (
        f'attachment; filename="{name}"'
        if encoded == name
        else f"attachment; filename*=utf-8''{encoded}"
    )


async def _refusal(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return error_response(error.status_code, error.detail)
    return error_response(400, str(error))
