"""Small models with random weights, ours and transformers'."""

import io
import json
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import jax
import numpy as np
import pytest
import sentencepiece
import torch
import transformers
from flax.traverse_util import unflatten_dict
from tokenizers import ByteLevelBPETokenizer
from transformers.models.nllb.tokenization_nllb import FAIRSEQ_LANGUAGE_CODES as NLLB_CODES

from flax_transformer import runs
from flax_transformer.cli import main
from flax_transformer.config import DataConfig, SavedConfig
from flax_transformer.data.synthetic.corpora import builtin_pairs
from flax_transformer.data.tokenizing.loading import build_tokenizer
from flax_transformer.data.tokenizing.tokenizer import written
from flax_transformer.fast.search.buckets import search_all
from flax_transformer.interop.twin import weight_table
from flax_transformer.model import Transformer

STOCK_SIZES = {
    "d_model": 12,
    "encoder_layers": 1,
    "decoder_layers": 2,
    "encoder_attention_heads": 3,
    "decoder_attention_heads": 3,
    "encoder_ffn_dim": 20,
    "decoder_ffn_dim": 20,
    "max_position_embeddings": 40,
}


class Result(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def cli(capsys):
    def run(*args):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(each) for each in args])
        return Result(stop.value.code, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def pairs():
    return builtin_pairs("en-zh", held_out=True)[:200]


@pytest.fixture(scope="session")
def make_run(tmp_path_factory, pairs):
    """A run whose every weight is random, biases and norm scales too."""
    texts = [text for pair in pairs for text in pair]

    def make(deviation=0.3, targets=(), **settings):
        tokenizer = build_tokenizer(texts, DataConfig(vocab_size=400), targets)
        settings["output_vocab_size"] = tokenizer.output_vocab_size
        sizes = {"src_vocab_size": tokenizer.vocab_size, "tgt_vocab_size": tokenizer.vocab_size}
        sizes |= {"embed_dim": 12, "num_layers": 1, "num_heads": 3, "ff_dim": 20, "max_length": 40}
        config, random = SavedConfig.from_table(sizes | settings), np.random.default_rng(0)
        flat = {
            row.flax_name: random.normal(row.flax_name.endswith("scale"), deviation, row.flax_shape)
            for row in weight_table(config.model)
        }
        saved = runs.SavedModel.of(config, unflatten_dict(flat, sep="."), tokenizer)
        return runs.create_run(tmp_path_factory.mktemp("run"), saved)

    return make


@pytest.fixture(scope="session")
def plain_run(make_run):
    return make_run()


@pytest.fixture(scope="session")
def our_greedy():
    def search(saved, sources):
        greedy = replace(saved.search, beam=1)
        found = search_all(Transformer(saved.config), saved.params, sources, greedy)
        return [[each for each in best.ids if each != saved.config.eos_id] for (best,) in found]

    return search


@pytest.fixture(scope="session")
def assert_same_model(our_greedy):
    """Hold a run to a transformers model and tokenizer, on a padded batch of pairs."""

    def check(run, model, tokenizer, pairs, tolerance=1e-5, greedy=True, **generation):
        saved = runs.load_model(run)
        config = saved.config
        sources, targets = (list(side) for side in zip(*pairs, strict=True))
        source_ids = saved.tokenizer.encode(sources)
        assert source_ids == tokenizer(sources).input_ids
        assert saved.tokenizer.encode(targets, True) == tokenizer(text_target=targets).input_ids

        batch = tokenizer(sources, padding=True, return_tensors="pt")
        labels = tokenizer(text_target=targets, padding=True, return_tensors="pt")
        start = torch.full((len(pairs), 1), model.generation_config.decoder_start_token_id)
        tgt = torch.cat([start, labels.input_ids[:, :-1]], dim=1)
        with torch.no_grad():
            expected = model(**batch, decoder_input_ids=tgt).logits.numpy()
        quickly = {"xla_backend_optimization_level": 0}
        apply = jax.jit(Transformer(config).apply, compiler_options=quickly)
        logits = np.asarray(apply({"params": saved.params}, batch.input_ids.numpy(), tgt.numpy()))
        real = labels.attention_mask.bool().numpy()
        error = np.abs(logits - expected)[real].max() / np.abs(expected[real]).max()
        assert error <= tolerance
        if not greedy:
            return error

        theirs = model.generate(**batch, **{"num_beams": 1} | generation)[:, 1:].tolist()
        for ours, ids in zip(our_greedy(saved, source_ids), theirs, strict=True):
            ids = ids[: [*ids, config.eos_id].index(config.eos_id)]
            assert ours == ids
            assert written(saved.tokenizer, ours) == tokenizer.decode(
                ids, skip_special_tokens=True
            ).replace("\ufffd", "")
        return error

    return check


def randomized(model):
    """transformers starts biases at 0 and scales at 1, which would hide a misplaced one."""
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        if "embed_positions" not in name or model.config.model_type.endswith("bart"):
            is_scale = "norm" in name and name.endswith("weight")
            tensor.normal_(float(is_scale), 0.3, generator=generator)
    return model.eval()


def train_pieces(texts, size, **options):
    """A SentencePiece model's file, and its pieces after the three special ones."""
    proto = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts),
        model_writer=proto,
        vocab_size=size,
        hard_vocab_limit=False,
        num_threads=1,
        minloglevel=2,
        **options,
    )
    model = sentencepiece.SentencePieceProcessor(model_proto=proto.getvalue())
    return proto.getvalue(), [model.id_to_piece(each) for each in range(3, len(model))]


@pytest.fixture(scope="session")
def make_marian(tmp_path_factory, pairs):
    """A checkpoint with opus-mt's habits, and its model and tokenizer."""
    source, target = (train_pieces(texts, 600) for texts in zip(*pairs, strict=True))

    def make(separate=False, **settings):
        folder = tmp_path_factory.mktemp("marian")
        (folder / "source.spm").write_bytes(source[0])
        (folder / "target.spm").write_bytes(target[0])
        if separate:
            specials = ["</s>", "<unk>", "<pad>"]
            vocabularies = {"vocab": specials + source[1], "target_vocab": specials + target[1]}
        else:
            pieces = sorted({*source[1], *target[1]})
            vocabularies = {"vocab": ["</s>", "<unk>", ">>cmn<<", *pieces, "<pad>"]}
        for name, tokens in vocabularies.items():
            (folder / f"{name}.json").write_text(json.dumps({t: i for i, t in enumerate(tokens)}))
        options = {"tokenizer_class": "MarianTokenizer", "separate_vocabs": separate}
        (folder / "tokenizer_config.json").write_text(json.dumps(options))
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

        pad = tokenizer.pad_token_id
        habits = {
            "vocab_size": len(vocabularies["vocab"]),
            "decoder_vocab_size": len(vocabularies["target_vocab" if separate else "vocab"]),
            "share_encoder_decoder_embeddings": not separate,
            "activation_function": "swish",
            "scale_embedding": True,
            "pad_token_id": pad,
            "decoder_start_token_id": pad,
        }
        config = transformers.MarianConfig(**STOCK_SIZES | habits | settings)
        model = randomized(transformers.MarianMTModel(config))
        model.generation_config.update(bad_words_ids=[[pad]], num_beams=4, max_length=40)
        model.save_pretrained(folder)
        return folder, model, tokenizer

    return make


@pytest.fixture(scope="session")
def make_bart(tmp_path_factory, pairs):
    """A checkpoint whose tokenizer is only vocab.json and merges.txt, with spare embeddings."""
    pieces = ByteLevelBPETokenizer()
    pieces.train_from_iterator(
        [text for pair in pairs for text in pair],
        vocab_size=500,
        special_tokens=["<s>", "<pad>", "</s>", "<unk>", "<mask>"],
        show_progress=False,
    )

    def make(**settings):
        folder = tmp_path_factory.mktemp("bart")
        pieces.save_model(str(folder))
        sizes = STOCK_SIZES | {"vocab_size": pieces.get_vocab_size() + 3}
        config = transformers.BartConfig(**sizes | settings)
        model = randomized(transformers.BartForConditionalGeneration(config))
        model.generation_config.update(forced_bos_token_id=0)
        model.save_pretrained(folder)
        return folder, model, transformers.AutoTokenizer.from_pretrained(folder)

    return make


@pytest.fixture(scope="session")
def make_t5(tmp_path_factory, pairs):
    """A checkpoint whose tokenizer is only spiece.model, with spare embeddings, as mT5's is."""
    ids = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
    texts = [*(text for pair in pairs for text in pair), "translate English to Chinese: German"]
    proto, pieces = train_pieces(texts, 600, character_coverage=1.0, **ids)

    def make(kind="T5", **settings):
        folder = tmp_path_factory.mktemp("t5")
        (folder / "spiece.model").write_bytes(proto)
        (folder / "tokenizer_config.json").write_text('{"extra_ids": 0}')
        sizes = {"d_model": 12, "d_kv": 5, "num_heads": 3, "d_ff": 20, "num_layers": 2}
        sizes |= {"vocab_size": len(pieces) + 8, "decoder_start_token_id": 0, "n_positions": 40}
        sizes |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 10}
        config = getattr(transformers, f"{kind}Config")(**sizes | settings)
        model = getattr(transformers, f"{kind}ForConditionalGeneration")(config)
        if settings.get("tie_word_embeddings") is False:
            model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
        randomized(model).save_pretrained(folder)
        return folder, model, transformers.AutoTokenizer.from_pretrained(folder)

    return make


@pytest.fixture(scope="session")
def make_multilingual(tmp_path_factory, pairs):
    """A checkpoint with the tokenizer of Nllb, M2M100, MBart or MBart50, and all its languages."""
    texts = [*(text for pair in pairs for text in pair), "Ẹ káàárọ̀ 한국어 Tiếng Việt"]

    def tokenizer_of(kind, folder):
        model_type = "unigram" if kind.startswith("MBart") else "bpe"
        proto, pieces = train_pieces(texts, 600, model_type=model_type, character_coverage=1.0)
        (folder / "sentencepiece.bpe.model").write_bytes(proto)
        if kind == "M2M100":  # its ids are fairseq's, in another order than SentencePiece's
            tokens = ["<s>", "<pad>", "</s>", "<unk>", *sorted(pieces)]
            (folder / "vocab.json").write_text(json.dumps({t: i for i, t in enumerate(tokens)}))
        tokenizer = getattr(transformers, f"{kind}Tokenizer").from_pretrained(folder)
        if kind in ("M2M100", "Nllb"):  # the published files list the tags
            tags = getattr(tokenizer, "lang_token_to_id", NLLB_CODES)
            tokenizer.add_special_tokens({"extra_special_tokens": [*tags]})
        tokenizer.save_pretrained(folder)
        return transformers.AutoTokenizer.from_pretrained(folder)

    @cache
    def make(kind):
        folder = tmp_path_factory.mktemp(kind)
        tokenizer, name = tokenizer_of(kind, folder), "MBart" if "MBart" in kind else "M2M100"
        sizes = STOCK_SIZES | {"vocab_size": len(tokenizer) + 108, "scale_embedding": True}
        start = {} if kind == "MBart" else {"decoder_start_token_id": 2}
        config = getattr(transformers, f"{name}Config")(**sizes, **start)
        model = randomized(getattr(transformers, f"{name}ForConditionalGeneration")(config))
        model.save_pretrained(folder)
        return folder, model, tokenizer

    return make
