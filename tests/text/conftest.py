"""Translators over a scripted engine, which shows what a model is given and what it may write."""

import io
import json
from dataclasses import dataclass, field

import pytest
import sentencepiece
import tokenizers
from sentencepiece.sentencepiece_model_pb2 import ModelProto

import flax_transformer as ft
from flax_transformer.config import ModelConfig, SavedConfig, SearchConfig, TextConfig
from flax_transformer.data import train_tokenizer
from flax_transformer.data.synthetic.corpora import builtin_pairs
from flax_transformer.data.tokenizing.fast import ending_in_eos
from flax_transformer.data.tokenizing.loading import load_tokenizer
from flax_transformer.decoding.hypothesis import Hypothesis


@dataclass
class ScriptedEngine:
    """It writes `write(source)`, a text or a ranked list of them, but for any banned tokens."""

    config: ModelConfig
    tokenizer: object
    write: object
    rate: object
    read: list = field(default_factory=list)
    searches: list = field(default_factory=list)
    runs_in_background: bool = False

    def starting_with(self, start_id):
        return self

    def search(self, sources, search, banned=(), seeds=()):
        found = []
        for ids, bans in zip(sources, banned, strict=True):
            self.read.append(self.tokenizer.decode(ids))
            self.searches.append(search)
            texts = self.write(self.read[-1])
            encoded = self.tokenizer.encode([texts] if isinstance(texts, str) else texts, True)
            allowed = [[id for id in ids if id not in bans] for ids in encoded]
            found.append([Hypothesis(ids, -1.0 - rank) for rank, ids in enumerate(allowed)])
        return found

    def score(self, pairs, search):
        return [self.rate(self.tokenizer.decode(target)) for _, target in pairs]


@pytest.fixture(scope="session")
def bpe():
    return train_tokenizer(builtin_pairs("en-zh", held_out=True)[:400], 500)


@pytest.fixture(scope="session")
def scripted(bpe):
    def make(write=str, rate=lambda text: 0.0, tokenizer=bpe, max_length=256, ngram=None, **text):
        size = tokenizer.vocab_size
        config = ModelConfig(src_vocab_size=size, tgt_vocab_size=size, max_length=max_length)
        settings = SavedConfig(config, SearchConfig(no_repeat_ngram=ngram), TextConfig(**text))
        engine = ScriptedEngine(config, tokenizer, write, rate)
        return ft.Translator.from_engine(engine, tokenizer, settings)

    return make


def sentencepiece_model(texts):
    file = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts),
        model_writer=file,
        vocab_size=200,
        hard_vocab_limit=False,
        character_coverage=1.0,
        minloglevel=2,
        **{"bos_id": 0, "pad_id": 1, "eos_id": 2, "unk_id": 3},
    )
    return ModelProto.FromString(file.getvalue())


@pytest.fixture
def marian(tmp_path_factory):
    def make(texts):
        folder, proto = tmp_path_factory.mktemp("marian"), sentencepiece_model(texts)
        for side in "source", "target":
            (folder / f"{side}.spm").write_bytes(proto.SerializeToString())
        ids = {each.piece: id for id, each in enumerate(proto.pieces)}
        (folder / "vocab.json").write_text(json.dumps(ids))
        return load_tokenizer(folder)

    return make


@pytest.fixture(scope="session")
def unigram():
    """Makes a tokenizer as T5's is made: SentencePiece's pieces and its rules of normalization."""

    def make(texts):
        proto = sentencepiece_model(texts)
        pieces = [(each.piece, each.score) for each in proto.pieces]
        backend = tokenizers.Tokenizer(tokenizers.models.Unigram(pieces, unk_id=3))
        rules = proto.normalizer_spec.precompiled_charsmap
        backend.normalizer = tokenizers.normalizers.Precompiled(rules)
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
        backend.decoder = tokenizers.decoders.Metaspace()
        specials = {f"{role}_token": f"<{role}>" for role in ("pad", "unk")}
        specials |= {"bos_token": "<s>", "eos_token": "</s>"}
        backend.add_special_tokens([*specials.values()])
        return ending_in_eos(backend, specials)

    return make
