"""Servers on loopback, over an engine that writes its source in upper case."""

import socket
import threading
from dataclasses import dataclass, field

import pytest
import uvicorn

import flax_transformer as ft
from flax_transformer.config import ModelConfig, SavedConfig, TextConfig
from flax_transformer.data import train_tokenizer
from flax_transformer.decoding.hypothesis import Hypothesis
from flax_transformer.server.app import Server
from flax_transformer.server.languages import Languages


@dataclass
class Shouting:
    config: ModelConfig
    tokenizer: object
    batches: list = field(default_factory=list)
    free: threading.Event = field(default_factory=threading.Event)
    runs_in_background = True

    def starting_with(self, start_id):
        return self

    def search(self, sources, search, banned=(), seeds=()):
        texts = list(map(self.tokenizer.decode, sources))
        self.batches.append(texts)
        assert self.free.wait(30)
        if "crash" in texts:
            raise RuntimeError(f"cannot translate {texts}")
        written = (self.tokenizer.encode([text.upper(), text.title()], True) for text in texts)
        return [[Hypothesis(ids, -rank) for rank, ids in enumerate(each)] for each in written]

    def score(self, pairs, search):
        return [0.0] * len(pairs)


@pytest.fixture(scope="session")
def shouting():
    tokenizer = train_tokenizer([("a b", "A B")] * 4, 300)
    config = ModelConfig(src_vocab_size=tokenizer.vocab_size, tgt_vocab_size=tokenizer.vocab_size)

    def make(pair="en:zh"):
        engine = Shouting(config, tokenizer)
        engine.free.set()
        settings = SavedConfig(config, text=TextConfig(language_pair=pair))
        return ft.Translator.from_engine(engine, tokenizer, settings)

    return make


@pytest.fixture(scope="session")
def languages(shouting):
    return Languages(shouting(), None, None)


@pytest.fixture(scope="module")
def serve(shouting, languages):
    """Starts a server, and gives its URL and the `Server`."""
    started = []

    def start(translator=None, key=None, local=True, glossary=None):
        server = Server(translator or shouting(), languages, glossary, key)
        listener = socket.create_server(("127.0.0.1", 0))
        runner = uvicorn.Server(uvicorn.Config(server.app(local), log_config=None, lifespan="off"))
        thread = threading.Thread(target=runner.run, args=([listener],))
        thread.start()
        started.append((runner, thread))
        return f"http://127.0.0.1:{listener.getsockname()[1]}", server

    yield start
    for runner, _ in started:
        runner.should_exit = True
    for _, thread in started:
        thread.join()
