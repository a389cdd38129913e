"""LibreTranslate's routes, with its parameters and its form of answers and errors."""

import asyncio
import secrets
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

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
from flax_transformer.server.guard import Guard, refusal
from flax_transformer.server.languages import Choice, Languages, name_of
from flax_transformer.server.parameters import MOST_CHARACTERS, Parameters, Upload
from flax_transformer.text.documents import SUFFIXES, Document, decode
from flax_transformer.text.glossary import Glossary, read_terms
from flax_transformer.translator import Translator
from flax_transformer.translator.pipeline import Pipeline, Translation

MOST_DOWNLOADS, DOWNLOAD_SECONDS = 64, 600
JAX_BATCH = 4  # sentences; each larger batch would be another program to compile


class Server:
    def __init__(
        self, translator: Translator, languages: Languages, glossary: Path | None, key: str | None
    ) -> None:
        self.translator, self.languages, self.key = translator, languages, key
        self.is_run = not translator.is_export
        self.downloads: dict[str, bytes] = {}
        # With a second thread, one batch's text is prepared while CTranslate2 searches another's.
        self.batcher = Batcher(threads=1 if self.is_run else 2)
        # The file is read now, so that no client meets its faults, its name or a later version.
        compiled = cache(Glossary)
        terms = read_terms(glossary, list(languages.directions)) if glossary else {}
        glossaries = {languages.directions[codes]: compiled(it) for codes, it in terms.items()}

        @lru_cache(maxsize=64)
        def pipeline_for(direction: Direction, n_best: int) -> Pipeline:
            terms, size = glossaries.get(direction), JAX_BATCH if self.is_run else None
            return translator.pipeline(*direction, n_best=n_best, glossary=terms, batch_size=size)

        self.pipeline_for = pipeline_for

    def warm_up(self) -> None:
        """JAX compiles a program for each shape of batch, so meet the usual ones now."""
        pipeline = self.pipeline_for(next(iter(self.languages.directions.values())), 1)
        for words in (2, 20, 40):
            for count in (1, JAX_BATCH):
                pipeline(["a " * words] * count)

    def app(self, local: bool) -> Starlette:
        page = Path(__file__).with_name("page.html").read_bytes()
        routes = [
            Route("/", lambda request: HTMLResponse(page)),
            Route("/health", lambda request: JSONResponse({"status": "ok"})),
            Route("/languages", lambda request: JSONResponse(self.languages.listing())),
            Route("/frontend/settings", self.settings),
            Route("/translate", self.translate, methods=["POST"]),
            Route("/detect", self.detect, methods=["POST"]),
            Route("/translate_file", self.translate_file, methods=["POST"]),
            Route("/download_file/{name}", self.download_file),
            Route("/explain", self.explain, methods=["GET", "POST"]),
        ]
        # Beyond loopback the key keeps strangers out, so other sites' pages may call the server.
        anyone: dict[str, Any] = {f"allow_{it}": ["*"] for it in ("origins", "methods", "headers")}
        middleware = [] if local else [Middleware(CORSMiddleware, **anyone)]
        middleware.append(Middleware(Guard, local=local))
        errors = HTTPException, InputError, ClientDisconnect
        handlers: dict[Any, Any] = dict.fromkeys(errors, lambda request, error: refusal(error))
        return Starlette(routes=routes, middleware=middleware, exception_handlers=handlers)

    async def settings(self, request: Request) -> Response:
        sides = zip(("source", "target"), next(iter(self.languages.directions)), strict=True)
        settings = {
            "charLimit": MOST_CHARACTERS,
            "frontendTimeout": 500,
            "apiKeys": bool(self.key),
            "keyRequired": bool(self.key),
            "suggestions": False,
            "filesTranslation": True,
            "supportedFilesFormat": list(SUFFIXES),
            "language": {side: {"code": code, "name": name_of(code)} for side, code in sides},
            "explain": self.is_run,
        }
        return JSONResponse(settings)

    async def translate(self, request: Request) -> Response:
        given = await self._parameters(request)
        texts, format = given.texts(), given.text("format", default="text")
        if format not in ("text", "html"):
            raise InputError(f"{format} format is not supported")
        try:
            alternatives = max(int(given.get("alternatives") or 0), 0)
        except (ValueError, TypeError, OverflowError):
            raise InputError("Invalid request: alternatives parameter is not a number") from None

        n_best = min(alternatives + 1, BEAM)  # a wider beam could change the best translation
        answers = await self._answers(given, texts, format, n_best)
        names = ["translatedText"]
        names += ["detectedLanguage"] if given["source"] == "auto" else []
        names += ["alternatives"] if alternatives else []
        names += ["warnings"] if any(answer["warnings"] for answer in answers) else []
        if isinstance(given["q"], list):
            return JSONResponse({name: [answer[name] for answer in answers] for name in names})
        return JSONResponse({name: answers[0][name] for name in names})

    async def detect(self, request: Request) -> Response:
        text = " ".join((await self._parameters(request)).texts())
        return JSONResponse(self.languages.detect(text))

    async def translate_file(self, request: Request) -> Response:
        given = await self._parameters(request)
        if not isinstance(file := given.get("file"), Upload):
            raise InputError("Invalid request: missing file parameter")
        path, target = Path(file.name), self.languages.find(given.text("target"))
        if not (format := SUFFIXES.get(path.suffix.lower())):
            known = " ".join(SUFFIXES)
            raise InputError(f"Invalid request: file format not supported; send one of {known}")
        try:
            text = await asyncio.to_thread(decode, file.content, format)
            (answer,) = await self._answers(given, [text], format, 1)
        except InputError as error:
            raise InputError(f"Cannot translate {path.name}: {error}") from error

        name = f"{secrets.token_urlsafe()}.{path.stem}_{target}{path.suffix}"
        if len(self.downloads) == MOST_DOWNLOADS:
            del self.downloads[next(iter(self.downloads))]
        self.downloads[name] = answer["translatedText"].encode()
        asyncio.get_running_loop().call_later(DOWNLOAD_SECONDS, self.downloads.pop, name, None)
        link = {"translatedFileUrl": f"{request.base_url}download_file/{quote(name)}"}
        return JSONResponse(link | {"warnings": answer["warnings"]} if answer["warnings"] else link)

    async def download_file(self, request: Request) -> Response:
        if (name := request.path_params["name"]) not in self.downloads:
            raise HTTPException(404, "There is no such file, or it has expired; translate it again")
        # As an attachment, a translated page is saved and never runs as one of this server's.
        saved = quote(name.partition(".")[2])
        headers = {"Content-Disposition": f"attachment; filename={saved}; filename*=utf-8''{saved}"}
        return Response(self.downloads[name], 200, headers, "application/octet-stream")

    async def explain(self, request: Request) -> Response:
        given = await self._parameters(request)
        text = given.text("q")
        if not self.is_run:
            raise HTTPException(404, "An export cannot explain itself; serve its run")
        choice = self.languages.choose(given.text("source"), given.text("target"), [text])
        directed = self.translator.directed(*choice.direction)
        async with self.batcher.threads:
            return HTMLResponse((await asyncio.to_thread(explain, directed, text)).html)

    async def _parameters(self, request: Request) -> Parameters:
        given = await Parameters.of(request)
        key = str(given.get("api_key", "")).encode(errors="replace")
        if self.key and not secrets.compare_digest(key, self.key.encode()):
            raise HTTPException(403, "Invalid API key")
        return given

    async def _answers(
        self, given: Parameters, texts: list[str], format: str, n_best: int
    ) -> list[dict[str, Any]]:
        source, target = given.text("source"), given.text("target")

        async def for_each_text(function: Callable, *arguments: Iterable) -> list:
            """Parsing and detecting take a thread, so that other requests go on meanwhile."""
            results = map(function, *arguments)
            is_quick = format == "text" and source != "auto" and "file" not in given
            return list(results) if is_quick else await asyncio.to_thread(list, results)

        def read(text: str) -> tuple[Document, Choice]:
            document = Document(text, format)
            return document, self.languages.choose(source, target, document.segments)

        documents, choices = zip(*await for_each_text(read, texts), strict=True)
        segments: dict[Direction, list[str]] = defaultdict(list)
        for choice in filter(lambda choice: choice.segments, choices):
            segments[choice.direction] += choice.segments.values()
        found = {}
        for direction, its in segments.items():
            pipeline = self.pipeline_for(direction, n_best)
            found[direction] = iter(await self.batcher.translate(pipeline, its))
        results = [{i: next(found[it.direction]) for i in it.segments} for it in choices]
        return await for_each_text(partial(_answer, n_best), documents, choices, results)


def _answer(
    n_best: int, document: Document, choice: Choice, found: dict[int, list[Translation]]
) -> dict[str, Any]:
    """`found` has the translations of those segments that were translated, by their index."""
    ranked, warnings = [], []
    for index, (line, segment) in enumerate(zip(document.lines, document.segments, strict=True)):
        ranked.append(found.get(index) or [Translation(segment, 0.0)])
        warnings += [f"line {line}: {warning}" for warning in ranked[-1][0].warnings]
        if choice.detected and index not in found and any(map(str.isalpha, segment)):
            warnings.append(f"line {line}: it seems to be in the target's language")
    # A segment with fewer translations than the others repeats its last.
    written = (document.write(it[: n + 1][-1].text for it in ranked) for n in range(n_best))
    best, *others = dict.fromkeys(written) if found else [document.source]
    return {
        "translatedText": best,
        "detectedLanguage": choice.detected,
        "alternatives": others,
        "warnings": warnings,
    }
