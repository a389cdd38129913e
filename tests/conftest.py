import os
from importlib.metadata import version

import numpy as np
import pytest

import flax_transformer as ft
from flax_transformer.cli import main
from flax_transformer.data.synthetic.corpora import builtin_pairs

# These tests spend their time compiling tiny models, which these flags make five times as fast.
# XLA aborts on a flag that it does not know, so the second is kept to the release that has it.
QUICK = ["--xla_backend_optimization_level=0"]
QUICK += ["--xla_cpu_use_fusion_emitters=false"] * version("jaxlib").startswith("0.10.")
os.environ.setdefault("XLA_FLAGS", " ".join(QUICK))

TINY = {"embed_dim": 32, "num_layers": 1, "num_heads": 2, "vocab_size": 500, "batch_tokens": 512}


@pytest.fixture(scope="session")
def tiny_settings():
    return dict(TINY)


@pytest.fixture(scope="session")
def tiny_corpus(tmp_path_factory):
    """400 synthetic English-Chinese pairs, as a TSV file."""
    path = tmp_path_factory.mktemp("corpus") / "pairs.tsv"
    pairs = builtin_pairs("en-zh", held_out=True)[:400]
    path.write_text("".join(f"{source}\t{target}\n" for source, target in pairs), encoding="utf-8")
    return path


@pytest.fixture(scope="session")
def tiny_run(tmp_path_factory, tiny_corpus):
    """A briefly trained run. Copy it before changing it."""
    out = tmp_path_factory.mktemp("runs") / "tiny"
    return ft.train(data=tiny_corpus, out=out, steps=200, eval_every=100, lr=1e-2, **TINY)


@pytest.fixture
def unscored(monkeypatch):
    """Runs end without their final score, whose beam search takes long to compile."""
    monkeypatch.setattr("flax_transformer.jobs.run.score_run", lambda *_, refit: None)


@pytest.fixture
def command(capsys):
    """Runs the command line, and gives its exit status, stdout and stderr."""

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main(list(map(str, arguments)))
        return stop.value.code, *capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def random_params():
    """Makes weights for a model with every tensor random, biases and norms included."""
    import jax

    def make(model, seed=0, deviation=0.3):
        ids = np.zeros((1, 1), np.int32)
        shapes = jax.eval_shape(model.init, jax.random.key(0), ids, ids)["params"]
        rng = np.random.default_rng(seed)

        def draw(path, leaf):
            centre = path[-1].key == "scale"
            return rng.normal(centre, deviation, leaf.shape).astype(np.float32)

        return jax.tree.map_with_path(draw, shapes)

    return make


@pytest.fixture
def bf16_processor(tmp_path_factory, monkeypatch):
    """The processor says that it has bf16 units. Products in bf16 run without them too."""
    listing = tmp_path_factory.mktemp("processor") / "cpuinfo"
    listing.write_text("flags\t\t: fpu avx2 avx512_bf16\n")
    monkeypatch.setenv("FLAX_TRANSFORMER_CPUINFO", str(listing))
