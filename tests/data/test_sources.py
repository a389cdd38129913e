"""Paths, URLs, data sets and Python objects; and the cache behind them."""

import gzip
import os
import signal
import subprocess
import sys
import threading
import traceback
import zlib
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest
from requests.adapters import Retry

from flax_transformer.data import cache
from flax_transformer.data.readers import formats
from flax_transformer.data.readers.sources import local_paths, recorded_source
from flax_transformer.data.readers.urls import lacks_secrets
from flax_transformer.data.synthetic.corpora import builtin_pairs
from flax_transformer.errors import InputError
from tests.data.samples import PAIRS, REVERSED, account, raw

AS_HTML = ("/typed.tsv", "/busy.tsv")  # some servers call everything HTML
RECORDS = [{"id": n, "translation": {"de": de, "fr": fr}} for n, (de, fr) in enumerate(PAIRS)]


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FLAX_TRANSFORMER_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def server(own_cache, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(Retry, "sleep", lambda *_: None)
    files = {
        "/a.tsv.gz?x=1,2": gzip.compress(raw(PAIRS).encode()),
        "/a.de": b"Ja.\n",
        "/a.fr": b"Oui.\n",
        "/cut.tsv": raw(PAIRS).encode(),
        "/page.tsv": b"<!DOCTYPE html><html>",
        "/login.tsv": b'\xef\xbb\xbf<?xml version="1.0"?>\n<!-- sign in -->\n<HTML lang="en">',
        "/bare.tsv": b"\n<head><title>Moved</title></head>",
        "/typed.tsv": b"<p>Please log in",
        "/down.tsv": b"",
        "/empty.tsv": b"",
        "/busy.tsv": raw(PAIRS).encode(),
    }

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            served.requests.append(self.path)
            if self.path not in files:
                return self.send_error(404)
            if self.path == "/down.tsv" or (self.path == "/busy.tsv" and len(served.requests) < 3):
                return self.send_error(503)
            etag = f'"{zlib.crc32(files[self.path])}"' if served.has_etags else ""
            if self.headers["If-None-Match"] == etag:
                self.send_response(304)
                return self.end_headers()
            self.send_response(200)
            self.send_header("ETag", etag)
            self.send_header("Content-Length", len(files[self.path]) + (self.path == "/cut.tsv"))
            self.send_header("Content-Type", "text/html" if self.path in AS_HTML else "text/plain")
            self.end_headers()
            self.wfile.write(files[self.path])

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as served:
        served.files, served.has_etags = files, True
        served.requests, served.url = [], f"http://127.0.0.1:{served.server_port}"
        threading.Thread(target=served.serve_forever, args=[0.01], daemon=True).start()
        yield served
        served.shutdown()


def test_a_url_is_downloaded_once_while_the_server_confirms_it(read, server, capsys):
    url = f"{server.url}/a.tsv.gz?x=1,2"
    assert list(read(url)) == PAIRS
    assert list(read(url, columns="2,1")) == REVERSED
    assert capsys.readouterr().err.count("downloading") == 1


@pytest.mark.parametrize("has_etags", [True, False])
def test_a_copy_of_a_url_serves_only_while_it_is_current_or_the_server_is_gone(
    read, server, own_cache, capsys, has_etags
):
    server.has_etags, url = has_etags, f"{server.url}/new.tsv"
    for pairs in PAIRS, REVERSED:
        server.files["/new.tsv"] = raw(pairs).encode()
        assert list(read(url)) == pairs
    assert len(list(own_cache.glob("downloads/*"))) == 1
    del server.files["/new.tsv"]
    with pytest.raises(InputError, match="404"):
        read(url)
    server.shutdown()
    server.server_close()
    assert list(read(url)) == REVERSED
    assert "refused; using the copy" in capsys.readouterr().err


def test_a_password_or_token_reaches_no_message_and_no_file(read, server, own_cache, capsys):
    server.files["/a.tsv?token=SECRET"] = raw(PAIRS).encode()
    host = server.url.replace("//", "//me:SECRET@")
    told = [account(read(f"{host}/a.tsv?token=SECRET"))]
    server.shutdown()
    server.server_close()
    unescaped = host.replace("SECRET", "SECRET/SECRET#")
    for source in (
        f"{host}/gone.tsv?token=SECRET",
        f"{host}/a.de?token=SECRET,{host}/a.fr,a.it",
        f"{unescaped}/a.zip#a.tsv",
        host.replace("http", "ftp"),
    ):
        with pytest.raises(InputError) as refusal:
            read(source)
        told += traceback.format_exception(refusal.value)
    told += [f"{it} {it.read_bytes()}" for it in own_cache.rglob("*") if it.is_file()]
    assert "SECRET" not in "".join([*told, *capsys.readouterr()])


@pytest.mark.parametrize(
    ("source", "recorded"),
    [
        ("https://me:a@b,c@host/x.zip?k=1,2#a,b", "https://***@host/x.zip?***#a,b"),
        ("http://token@host/a?k=1,http://host/b?k=2", "http://***@host/a?***,http://host/b?***"),
        ("https://host?mail=a@b&k=1", "https://host?***"),
        ("https://bob:1234/abc@host/x", "https://***@host/x"),
        ("https://me@corp.com:pw/x@host/x", "https://***@host/x"),
        ("https://host:80/x?mail=a@b&k=1", "https://***@***"),
        ("https://host/set@v2/a.tsv", "https://host/set@v2/a.tsv"),
    ],
)
def test_a_url_is_recorded_without_its_secrets(read, source, recorded):
    assert recorded_source(source) == recorded_source(recorded) == recorded
    assert lacks_secrets(recorded) == (source != recorded)
    if source != recorded:
        with pytest.raises(InputError, match="give the whole URL again"):
            read(recorded)


def test_only_its_owner_can_read_the_cache(read, server, own_cache):
    read(f"{server.url}/a.tsv.gz?x=1,2")
    assert {path.stat().st_mode & 0o077 for path in [own_cache, *own_cache.rglob("*")]} == {0}


def test_two_urls_are_aligned_files(read, server):
    assert list(read(f"{server.url}/a.de,{server.url}/a.fr")) == [("Ja.", "Oui.")]


@pytest.mark.parametrize(
    ("name", "message"),
    [("gone.tsv", "404"), ("cut.tsv", "IncompleteRead")]
    + [(f"{page}.tsv", "web page") for page in ("page", "login", "bare", "typed", "empty")],
)
def test_a_failed_download_is_not_kept(read, server, name, message):
    for _ in range(2):
        with pytest.raises(InputError, match=message):
            read(f"{server.url}/{name}")
    assert len(server.requests) == 2


def test_a_busy_server_is_asked_again_but_not_for_ever(read, server):
    assert list(read(f"{server.url}/busy.tsv")) == PAIRS
    with pytest.raises(InputError, match="503"):
        read(f"{server.url}/down.tsv")
    assert server.requests == ["/busy.tsv"] * 3 + ["/down.tsv"] * 5


def test_an_existing_path_wins_over_its_comma_and_hash(read):
    Path("a").write_text("Ja.\n")
    Path("b#c").write_text("Oui.\n")
    assert list(read("a,b#c")) == [("Ja.", "Oui.")]
    assert list(read("a,b#c", raw(PAIRS))) == PAIRS


def test_a_missing_file_is_named_with_its_likely_spelling(read):
    Path("train.de").touch()
    Path("train.fr").touch()
    with pytest.raises(InputError, match=r"no file 'trian\.fr'; did you mean 'train\.fr'"):
        read("train.de,trian.fr")


def test_a_source_made_absolute_works_from_anywhere(read, tmp_path, monkeypatch):
    Path("a.de").write_text("Ja.\n")
    Path("a.fr").write_text("Oui.\n")
    source = recorded_source("a.de,a.fr")
    monkeypatch.chdir(tmp_path.parent)
    assert list(read(source)) == [("Ja.", "Oui.")]
    for unchanged in ("builtin:copy", "hf:owner/name:de-fr", "https://example.org/a,b.zip#c"):
        assert recorded_source(unchanged) == unchanged


@pytest.mark.parametrize(
    ("source", "paths"),
    [
        ("c.zip#a.de,a.fr", ["c.zip"]),
        ("a.de,c.zip#a.fr", ["a.de", "c.zip"]),
        ("https://example.org/a.fr,a.de", ["a.de"]),
        ("set#test", ["set"]),
        ("hf:set:de-fr:test", ["set"]),
        ("hf:owner/name", []),
        ("builtin:copy", []),
    ],
)
def test_the_files_that_a_source_reads_are_known(read, source, paths):
    Path("a.de").touch()
    Path("c.zip").touch()
    Path("set").mkdir()
    assert local_paths(source) == list(map(Path, paths))


def test_a_pipe_is_read(read):
    os.mkfifo("pipe")
    threading.Thread(target=Path("pipe").write_bytes, args=[raw(PAIRS).encode()]).start()
    assert list(read("pipe")) == PAIRS


def test_a_builtin_corpus_is_called_synthetic_and_can_be_reversed(read):
    corpus = read("builtin:en-zh", columns="zh,en")
    assert next(iter(corpus)) == builtin_pairs("en-zh")[0][::-1]
    assert "synthetic" in account(corpus)
    with pytest.raises(InputError, match="builtin:copy"):
        read("builtin:nothing")


@pytest.mark.parametrize(
    "make",
    [
        lambda: PAIRS,
        lambda: iter(PAIRS),
        lambda: dict(PAIRS).items(),
        lambda: np.array(PAIRS),
        lambda: RECORDS,
        lambda: pd.DataFrame(REVERSED, columns=["target", "source"]),
        lambda: datasets.Dataset.from_list(RECORDS).with_format("numpy"),
        lambda: datasets.Dataset.from_list(RECORDS).to_iterable_dataset(),
        lambda: datasets.DatasetDict(train=datasets.Dataset.from_list(RECORDS)),
    ],
)
def test_any_iterable_of_pairs_is_a_corpus(read, make):
    assert list(read(make())) == PAIRS


def test_given_pairs_have_no_header_and_a_text_is_not_a_pair(read):
    assert list(read([("en", "zh"), ("a", "b")])) == [("en", "zh"), ("a", "b")]
    with pytest.raises(InputError, match="not a pair"):
        read(["ab", "cd"])


def test_parquet_and_saved_data_sets(read):
    train, test = datasets.Dataset.from_list(RECORDS), datasets.Dataset.from_list(RECORDS[:1])
    train.to_parquet("a.parquet")
    train.save_to_disk("one")
    datasets.DatasetDict(test=test, train=train).save_to_disk("splits")
    for index in range(2):
        train.shard(2, index).to_parquet(f"shards/train-0000{index}-of-00002.parquet")
    for source in ("a.parquet", "one", "splits", "shards"):
        assert list(read(source)) == PAIRS
    assert list(read("splits#test")) == PAIRS[:1]
    with pytest.raises(InputError, match="test, train"):
        read("splits#dev")
    with pytest.raises(InputError, match=r"cannot read b\.parquet"):
        read("b.parquet", Path("a.parquet").read_bytes()[:-9])


def test_an_hf_name_takes_a_configuration_and_a_split(read, monkeypatch, tmp_path):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "hf")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    datasets.Dataset.from_list(RECORDS).to_parquet("set/de-fr/train.parquet")
    datasets.Dataset.from_list(RECORDS[:2]).to_parquet("set/de-fr/test.parquet")
    Path("set/README.md").write_text(
        "---\nconfigs:\n- config_name: de-fr\n  data_dir: de-fr\n"
        "- config_name: fr-de\n  data_dir: de-fr\n---\n"
    )
    assert list(read("hf:set:de-fr")) == PAIRS
    Path("set/de-fr/test.parquet").rename("test.parquet")
    Path("set/de-fr/test.parquet").write_text("only the split that is asked for is read")
    assert list(read("hf:set:fr-de")) == REVERSED
    Path("test.parquet").replace("set/de-fr/test.parquet")
    assert list(read(recorded_source("hf:set:de-fr:test"))) == PAIRS[:2]
    for source, cause in {
        "hf:set:test": "'test' not found.*de-fr.*hf:NAME::SPLIT",
        "hf:set/README.md": "give set/README.md without it",
        "hf:./sets": "there is no folder './sets'",
    }.items():
        with pytest.raises(InputError, match=cause):
            read(source)


def test_a_hub_configuration_gives_the_direction(read, monkeypatch, own_cache):
    features = {"id": datasets.Value("int32"), "translation": datasets.Translation(["de", "fr"])}
    train = datasets.Dataset.from_list(RECORDS, datasets.Features(features))

    def load_dataset(name, config, split, streaming):
        assert streaming, "or else every split is fetched"
        return {"train": train.to_iterable_dataset()}

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert list(read("hf:owner/name:de-fr")) == PAIRS
    assert list(read("hf:owner/name:fr-de")) == REVERSED


def test_a_second_reading_comes_from_the_cache(read, monkeypatch):
    first = read("a.tsv", raw([*PAIRS, ("Leer.", "")]))
    monkeypatch.setattr(formats, "read_delimited", None)
    again = read("a.tsv")
    assert (list(again), again.summary) == (PAIRS, first.summary)


def test_a_change_that_keeps_the_size_and_time_is_seen(read):
    before = read("a.tsv", "Ja.\tOui.\n")
    stat = Path("a.tsv").stat()
    Path("a.tsv").write_text("Ja.\tNon.\n")
    os.utime("a.tsv", ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert list(read("a.tsv")) == [("Ja.", "Non.")]
    assert read("a.tsv").fingerprint != before.fingerprint


def test_a_damaged_entry_is_made_again(read, own_cache):
    read("a.tsv", raw(PAIRS))
    (text,) = own_cache.glob("corpora/*/text.bin")
    text.write_bytes(b"x")
    assert list(read("a.tsv")) == PAIRS


def test_a_killed_builder_leaves_nothing_that_is_used_or_stays(own_cache):
    script = (
        "import os; from flax_transformer.data.cache import cached\n"
        "cached('kind', 'key', lambda to: ((to / 'a').write_text('half'), os.kill(os.getpid(), 9)))"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    assert list(own_cache.glob("partial/*/a"))
    entry = cache.cached("kind", "key", lambda to: (to / "a").write_text("whole"))
    assert (entry / "a").read_text() == "whole"
    os.utime(*own_cache.glob("partial/*"), (0, 0))
    cache.cached("kind", "other", lambda to: None)
    assert not list(own_cache.glob("partial/*"))


def test_builders_that_overlap_all_get_a_whole_entry(own_cache):
    together = threading.Barrier(3, timeout=60)

    def build(folder):
        (folder / "a").write_text("a")
        together.wait()
        (folder / "b").write_text("b")

    with ThreadPoolExecutor(3) as threads:
        entries = list(threads.map(lambda _: cache.cached("kind", "key", build), range(3)))
    assert [(it / "a").read_text() + (it / "b").read_text() for it in entries] == ["ab"] * 3


def test_a_cache_that_cannot_be_written_names_the_variable(read, own_cache):
    own_cache.write_text("a file is in the way")
    with pytest.raises(InputError, match="FLAX_TRANSFORMER_CACHE"):
        read("a.tsv", raw(PAIRS))
