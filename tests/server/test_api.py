import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import requests
from libretranslatepy import LibreTranslateAPI

import flax_transformer as ft
from flax_transformer.data.directions import Direction
from flax_transformer.server import app, guard, parameters
from flax_transformer.server.app import Server
from flax_transformer.server.languages import Languages

EN_ZH = {"source": "en", "target": "zh"}


@pytest.fixture(scope="module")
def url(serve):
    return serve()[0]


def post(url, headers=None, **fields):
    return requests.post(f"{url}/translate", json=EN_ZH | fields, headers=headers)


def until(condition):
    for _ in range(3000):
        if condition():
            return
        time.sleep(0.01)
    pytest.fail("it never happened")


def test_libretranslates_own_client_works(url):
    client = LibreTranslateAPI(url)
    assert client.translate("good day.\n\n  see you", "en", "zh-Hans") == "GOOD DAY.\n\n  SEE YOU"
    assert client.languages() == [
        {"code": "en", "name": "English", "targets": ["zh"]},
        {"code": "zh", "name": "Chinese", "targets": []},
    ]
    assert [client.detect(it)[0]["language"] for it in ("Good day.", "你好。")] == ["en", "zh"]
    assert requests.get(f"{url}/health").json() == {"status": "ok"}


def test_answers_have_libretranslates_shapes(url):
    assert post(url, q="hi").json() == {"translatedText": "HI"}
    assert post(url, q="hi", alternatives=9).json() == {
        "translatedText": "HI",
        "alternatives": ["Hi"],
    }
    found = post(url, q=["where is the station", "", "12"], source="auto", alternatives="1").json()
    assert found["translatedText"] == ["WHERE IS THE STATION", "", "12"]
    assert found["alternatives"] == [["Where Is The Station"], [], []]
    assert [each["language"] for each in found["detectedLanguage"]] == ["en"] * 3


def test_parameters_may_come_in_the_url_or_a_multipart_form(url):
    fields = EN_ZH | {"q": "é & b"}
    for how in {"params": fields}, {"files": {name: (None, it) for name, it in fields.items()}}:
        assert requests.post(f"{url}/translate", **how).json() == {"translatedText": "É & B"}


def test_a_form_is_read_as_utf8_and_may_repeat_q(url):
    def sent(body):
        headers = {"Content-Type": "application/x-www-form-urlencoded"}
        return requests.post(f"{url}/translate", body, params=EN_ZH, headers=headers).json()

    assert sent("q=café&q=th%C3%A9".encode()) == {"translatedText": ["CAFÉ", "THÉ"]}
    assert "not UTF-8" in sent("q=café".encode("latin-1"))["error"]
    assert requests.post(f"{url}/translate", json={"q": "a"}, params=EN_ZH).ok


def test_each_text_of_a_list_has_its_own_language(url):
    chinese = "今天天气很好，我们去公园吧 ok。"
    found = post(url, q=[chinese, "i like cats"], source="auto").json()
    assert found["translatedText"] == [chinese, "I LIKE CATS"]
    assert [each["language"] for each in found["detectedLanguage"]] == ["zh", "en"]


def test_html_keeps_its_markup_and_its_escapes(url):
    found = post(url, q='<p>a <a href="u">b</a> &lt; <code>c</code></p>', format="html").json()
    assert found["translatedText"] == '<p>A <a href="u">B</a> &lt; <code>c</code></p>'


@pytest.mark.parametrize(
    ("text", "expected", "language"),
    [
        ("what does 一石二鸟 mean", "WHAT DOES 一石二鸟 MEAN", "en"),
        ("I like 北京烤鸭", "I LIKE 北京烤鸭", "en"),
        ("我喜欢看 New York Times\n", None, "zh"),
        ("请打开 https://example.com/the/page/that/you/wanted/to/read", None, "zh"),
        (
            "今天天气很好，我们去公园吧 ok。\n\nthanks",
            "今天天气很好，我们去公园吧 ok。\n\nTHANKS",
            "en",
        ),
    ],
)
def test_only_lines_in_the_targets_language_come_back_as_they_are(url, text, expected, language):
    found = post(url, q=text, source="auto").json()
    assert found["translatedText"] == (expected or text)
    assert found["detectedLanguage"]["language"] == language
    is_kept = found["translatedText"].split("\n")[0] in text
    assert found.get("warnings") == (
        ["line 1: it seems to be in the target's language"] if is_kept else None
    )


def test_warnings_come_with_the_translation(url):
    text = "hi\n" + "a %s " * 11
    warnings = ["line 2: a sentence has too many spans to copy, so it was split"]
    assert post(url, q=text).json()["warnings"] == warnings
    assert post(url, q=["hi", text]).json()["warnings"] == [[], warnings]
    upload = requests.post(f"{url}/translate_file", EN_ZH, files={"file": ("a.txt", text)})
    assert upload.json()["warnings"] == warnings


@pytest.mark.parametrize("step", ["__init__", "write"])
def test_a_slow_document_holds_up_no_other_request(url, monkeypatch, step):
    began, may_end, method = threading.Event(), threading.Event(), getattr(app.Document, step)

    def slowly(*arguments):
        began.set()
        assert may_end.wait(10)
        return method(*arguments)

    monkeypatch.setattr(app.Document, step, slowly)
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(post, url, q="<p>a", format="html")
        assert began.wait(10) and requests.get(f"{url}/health").ok
        may_end.set()
    assert slow.result().json() == {"translatedText": "<p>A"}


@pytest.mark.parametrize(
    ("fields", "status", "message"),
    [
        ({}, 400, "Invalid request: missing q parameter"),
        ({"q": "a", "target": ""}, 400, "Invalid request: missing target parameter"),
        ({"q": "a", "source": "fr"}, 400, "fr is not supported"),
        ({"q": "a", "source": "zh", "target": "en"}, 400, "English (en) is not available as a"),
        ({"q": "a", "target": "zh-Hant"}, 400, "zh-Hant is not supported"),
        ({"q": "a", "format": "pdf"}, 400, "pdf format is not supported"),
        ({"q": "a", "alternatives": "x"}, 400, "alternatives parameter is not a number"),
        ({"q": ["a", 1]}, 400, "q parameter is not text"),
        ({"q": "\ud800"}, 400, "q parameter is not text"),
        ({"q": "a", "source": ["en"]}, 400, "source parameter is not text"),
        ({"q": "a" * (parameters.MOST_CHARACTERS + 1)}, 413, "exceeds text limit"),
        ({"q": [""] * (parameters.MOST_TEXTS + 1)}, 413, "exceeds text limit"),
        ({"q": "a", "other": "a" * guard.MOST_BYTES}, 413, "2,000,000 bytes"),
    ],
)
def test_a_bad_request_gets_libretranslates_form_of_error(url, fields, status, message):
    response = post(url, **fields)
    assert response.status_code == status
    assert message in response.json()["error"]


def test_a_body_that_is_no_json_object_or_has_no_end_is_refused(url):
    headers = {"Content-Type": "application/json"}
    for body, status in (b"[1]", 400), (b"{", 400), (iter([b" " * 100_001] * 20), 413):
        response = requests.post(f"{url}/translate", body, headers=headers)
        assert (response.status_code, [*response.json()]) == (status, ["error"])
    assert requests.get(f"{url}/translate").status_code == 405


def test_a_file_is_translated_and_downloaded_until_it_expires(url, monkeypatch):
    def upload(name, content="# hi\n\n`code`\n"):
        return requests.post(f"{url}/translate_file", EN_ZH, files={"file": (name, content)})

    download = requests.get(upload("../my guide.md").json()["translatedFileUrl"])
    assert download.content == b"# HI\n\n`code`\n"
    assert download.headers["Content-Disposition"].endswith("''my%20guide_zh.md")
    assert "format not supported" in upload("a.docx").json()["error"]
    assert "a.po: line 3" in upload("a.po").json()["error"]
    assert requests.post(f"{url}/translate_file", EN_ZH).status_code == 400

    monkeypatch.setattr(app, "DOWNLOAD_SECONDS", 0)
    link = upload("a.txt").json()["translatedFileUrl"]
    until(lambda: requests.get(link).status_code == 404)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "evil.example"}, 403),
        ({"Host": "127.0.0.1.evil.example:80"}, 403),
        ({"Origin": "https://evil.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "localhost:1", "Origin": "http://localhost:1"}, 200),
        ({"Host": "[::1]:1"}, 200),
    ],
)
def test_on_loopback_only_this_machine_and_its_own_page_may_ask(url, headers, status):
    assert post(url, headers, q="a").status_code == status


def test_a_key_is_demanded_wherever_the_model_is_used(serve):
    url, _ = serve(key="sécret", local=False)
    for route in ("translate", "detect", "translate_file", "explain"):
        for key in ({}, {"api_key": "wrong"}):
            assert requests.post(f"{url}/{route}", EN_ZH | {"q": "a"} | key).status_code == 403
    assert LibreTranslateAPI(url, "sécret").translate("a", "en", "zh") == "A"
    foreign = post(
        url, {"Host": "a.example", "Origin": "https://b.example"}, q="a", api_key="sécret"
    )
    assert (foreign.status_code, foreign.headers["Access-Control-Allow-Origin"]) == (200, "*")


def test_waiting_requests_share_a_batch_and_more_are_refused(serve, monkeypatch, capfd):
    monkeypatch.setattr(guard, "MOST_REQUESTS", 6)
    url, server = serve()
    engine = server.translator.engine
    engine.free.clear()
    with ThreadPoolExecutor(6) as pool:
        first = pool.submit(post, url, q="first")
        until(lambda: engine.batches)
        pool.submit(post, url, q="second")
        until(lambda: len(engine.batches) == 2)
        others = pool.map(lambda text: post(url, q=text), ["a", "b", "crash", "c"])
        until(lambda: sum(map(len, server.batcher.waiting.values())) == 4)
        assert post(url, q="late").status_code == 429
        assert requests.get(f"{url}/health").ok
        engine.free.set()
    answers = [it.json().get("translatedText", it.status_code) for it in [first.result(), *others]]
    assert answers == ["FIRST", "A", "B", 500, "C"]
    assert sorted(engine.batches[2]) == ["a", "b", "c", "crash"]
    logged = capfd.readouterr().err
    assert "RuntimeError" in logged and "crash" not in logged


def test_the_glossary_applies(serve, tmp_path):
    (tmp_path / "terms.tsv").write_text("green tea\t绿茶\n", encoding="utf-8")
    url, _ = serve(glossary=tmp_path / "terms.tsv")
    (tmp_path / "terms.tsv").unlink()  # it was read at the start
    assert "绿茶" in post(url, q="i like green tea").json()["translatedText"]


def test_a_glossarys_columns_follow_the_languages_that_were_named(shouting, tmp_path):
    (tmp_path / "terms.csv").write_text("zh,en\n绿茶,green tea\n", encoding="utf-8")
    translator = shouting(None)
    server = Server(translator, Languages(translator, "en", "zh"), tmp_path / "terms.csv", None)
    ((found,),) = server.pipeline_for(Direction(), 1)(["i like green tea"])
    assert found.text == "I LIKE 绿茶"


def test_languages_that_were_not_recorded_must_be_named(shouting):
    with pytest.raises(ft.InputError, match="--from en --to zh"):
        Languages(shouting(None), "en", None)
    with pytest.raises(ft.InputError, match="it has en:zh"):
        Languages(shouting(), "en", "fr")
    named = Languages(shouting(None), "Spanish", "bzd")
    assert named.directions == {("es", "bzd"): Direction()}
    texts = "¿Dónde está la casa de mi madre?", "Ye' tö bë́ sa̠wë́ i̠ kuéki̠"  # the second is synthetic
    assert [named.detect(text)[0]["language"] for text in texts] == ["es", "bzd"]


def test_a_models_own_tags_are_offered_as_the_usual_codes():
    tags = ["deu_Latn", "zho_Hans", "zho_Hant", "arb_Arab", "pt_XX"]
    model = SimpleNamespace(directions=[Direction("eng_Latn", tag) for tag in tags])
    assert Languages(model, None, None).codes == ["en", "de", "zh", "zh-Hant", "ar", "pt"]
