"""`flax-transformer serve`"""

import os
import signal
import socket
import sys
from typing import Annotated

import typer

from flax_transformer.cli.languages import From, To, load_directed
from flax_transformer.cli.options import Run
from flax_transformer.cli.translate import GlossaryFile
from flax_transformer.errors import InputError, note, require

KEY = "FLAX_TRANSFORMER_API_KEY"


def command(
    run: Run,
    host: Annotated[
        str, typer.Option(help=f"The address to listen on. Any but loopback needs ${KEY}.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 5000,
    source_language: From = None,
    target_language: To = None,
    glossary: GlossaryFile = None,
) -> None:
    """Translate over HTTP, with LibreTranslate's API and a small page."""
    for package in ("starlette", "uvicorn", "python_multipart", "py3langid"):
        require(package, "serve", "serve")
    import uvicorn

    from flax_transformer.server.app import Server
    from flax_transformer.server.guard import is_loopback
    from flax_transformer.server.languages import Languages

    local, key = is_loopback(host), os.environ.get(KEY)
    if not local and not key:
        raise InputError(f"other machines could reach {host!r}; set {KEY} to a secret for clients")
    translator = load_directed(run, None, None)
    server = Server(
        translator, Languages(translator, source_language, target_language), glossary, key
    )

    with _listening(host, port) as listener:
        server.warm_up()  # clients that come early wait, so /health answers only after this
        address = f"[{host}]" if ":" in host else host
        note(f"serving {run} at http://{address}:{listener.getsockname()[1]}")
        # uvicorn finishes the requests in hand, and then passes the signal on to this handler.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        # Its access log is off because a URL may hold text or a key.
        config = uvicorn.Config(
            server.app(local), log_level="error", access_log=False, lifespan="off", ws="none"
        )
        uvicorn.Server(config).run([listener])


def _listening(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise InputError(
            f"cannot listen on {host}, port {port}: {error.strerror}; change --host or --port"
        ) from error
    # Otherwise the second part of an answer waits 40 ms for the first to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
