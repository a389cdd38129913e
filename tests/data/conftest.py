import pytest

from flax_transformer.config import DataConfig
from flax_transformer.data.corpus import open_corpus


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Opens a source from the test's own folder, after writing `content` to it if given."""
    monkeypatch.chdir(tmp_path)

    def read(source, content=None, **settings):
        if content is not None:
            data = content if isinstance(content, bytes) else content.encode()
            (tmp_path / source).write_bytes(data)
        corpus = open_corpus([source], DataConfig(**settings))
        summary = corpus.summary
        assert summary.read == summary.kept + sum(summary.dropped.values())
        assert summary.kept == len(corpus)
        return corpus

    return read
