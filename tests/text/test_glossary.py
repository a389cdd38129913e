import pytest

import flax_transformer as ft

TERMS = {
    "tea": "乌龙茶",
    "green tea": "G",
    "tea house party": "H",
    "Apple": "Firma",
    "apple": "Apfel",
    "café": "C",
    "C++": "P",
    "Windows NT4": "W",
    "don": "D",
    "C": "c",
    ".NET": "N",
    "北京": "Peking",
    "北京大学": "PKU",
    "แมว": "cat",
}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("I like TEA, not steak or teas.", "I like 乌龙茶, not steak or teas."),
        ("A green  tea, a green tea house party.", "A G, a green H."),
        ("An apple of Apple's.", "An Apfel of Firma's."),
        ("In a cafe\u0301 we don't use C++.", "In a C we don't use P."),
        ("See https://a.org/tea or `tea` on Windows NT4.", "See https://a.org/tea or `tea` on W."),
        ("我在北京大学喝tea，不在北京。", "我在PKU喝乌龙茶，不在Peking。"),
        ("ฉันชอบแมวมาก", "ฉันชอบcatมาก"),
        ("Tea", "乌龙茶"),
        ("Go. Net is C# or .net now.", "Go. Net is C# or N now."),
    ],
)
def test_terms_match_whole_words_in_any_case_and_longest_first(scripted, text, expected):
    assert scripted().translate([text], glossary=TERMS) == [expected]


def test_every_term_appears_whatever_the_model_writes(scripted):
    (text,) = scripted(lambda _: "x.").translate(["tea and " * 25 + "so."], glossary=TERMS)
    assert text.count("乌龙茶") == 25


def test_a_model_of_another_job_takes_a_glossary_too(scripted):
    translator = scripted(translates=False)
    assert translator.translate(["tea {0} is"], glossary=TERMS) == ["乌龙茶 {0} is"]


@pytest.mark.parametrize(
    ("name", "content", "encoding"),
    [
        ("a.tsv", "tea\t乌龙茶\nJAX\tJAX\n", "utf-8"),
        ("a.tsv", "tea\t乌龙茶", "utf-16"),
        ("a.tsv", "tea\t乌龙茶\ta drink\n\ncat\t猫\n", "utf-8"),
        ("a.csv", 'source,target\r\n"a, b",甲\r\ntea,乌龙茶\r\n', "utf-8-sig"),
        ("a.csv", "Term,Translation\ntea,乌龙茶\nin,in", "utf-8"),
        ("a.csv", "zh;en\n乌龙茶;tea\n", "utf-8"),
    ],
)
def test_a_file_is_read_as_people_save_it(scripted, tmp_path, name, content, encoding):
    (tmp_path / name).write_bytes(content.encode(encoding))
    translator = scripted(str.lower, language_pair="en:zh")
    expected = "my 乌龙茶 term in " + ("JAX" if "JAX" in content else "jax")
    assert translator.translate(["My tea term in Jax"], glossary=tmp_path / name) == [expected]


@pytest.mark.parametrize("terms", [{"tea": ""}, {"tea": 1}, {"a b": "x", "a  b": "y"}, ["tea"]])
def test_a_glossary_that_says_nothing_or_two_things_is_refused(scripted, terms):
    with pytest.raises(ft.InputError, match="glossary"):
        scripted().translate(["Hi."], glossary=terms)


@pytest.mark.parametrize("row", ["source\t来源", "IT\tIT", "German\tDeutsch", "no\t不"])
def test_a_first_term_is_not_taken_for_a_header(scripted, tmp_path, row):
    (tmp_path / "a.tsv").write_text(f"{row}\ntea\t茶\n", "utf-8")
    term, translation = row.split("\t")
    assert scripted(lambda _: "x").translate([term], glossary=tmp_path / "a.tsv") == [translation]


def test_the_command_takes_a_glossary(command, tiny_run, tmp_path):
    (tmp_path / "terms.tsv").write_text("tea\t乌龙茶\n", "utf-8")
    status, output, _ = command(
        "translate", tiny_run, "I like tea.", "--glossary", tmp_path / "terms.tsv"
    )
    assert (status, output.count("乌龙茶")) == (0, 1)


def test_the_command_translates_a_file_in_its_format(command, tiny_run, tmp_path):
    source, target, terms = tmp_path / "a.md", tmp_path / "b.md", tmp_path / "terms.tsv"
    source.write_text("# tea\n\n```\ntea\n```\n", "utf-8")
    terms.write_text("tea\t乌龙茶\n", "utf-8")
    translate = "translate", tiny_run, "--glossary", terms
    assert command(*translate, "--input", source, "--output", target)[:2] == (0, "")
    expected = "# 乌龙茶\n\n```\ntea\n```\n"
    assert target.read_text("utf-8") == command(*translate, "--input", source)[1] == expected
    assert "--input" in command(*translate, source)[2]
    for wrong in (
        ["Hi.", "--output", target],
        ["--format", "md"],
        ["--input", source, "--n-best", 2],
    ):
        assert command(*translate, *wrong)[0] == 2


@pytest.mark.parametrize(
    "content",
    [
        '"Acme, Inc."\t"Acme, AG"\ntea\tTee\n',
        '"Acme, Inc."\t"Acme, AG"\n"tea"\t"Tee"\n',
        '"Acme, Inc.", "Acme, AG"\ntea, Tee\n',
        "Acme, Inc.;Acme, AG;a firm, old, large\ntea;Tee\n",
    ],
)
def test_a_term_may_hold_a_comma(scripted, tmp_path, content):
    (tmp_path / "terms").write_text(content, "utf-8")
    found = scripted().translate(["Acme, Inc. has tea"], glossary=tmp_path / "terms")
    assert found == ["Acme, AG has Tee"]


def test_an_unclosed_quote_is_named_and_swallows_no_term(scripted, tmp_path):
    (tmp_path / "a.csv").write_text('milk,牛奶\ntea,"乌龙茶\ncoffee,咖啡\n', "utf-8")
    with pytest.raises(ft.InputError, match=r"line 2 .* unclosed quote"):
        scripted().translate(["Hi."], glossary=tmp_path / "a.csv")


def test_a_glossary_of_other_languages_is_refused(scripted, tmp_path):
    (tmp_path / "a.tsv").write_text("de\tfr\nGift\tpoison\n", "utf-8")
    with pytest.raises(ft.InputError, match="is for de and fr"):
        scripted(language_pair="en:zh").translate(["A gift."], glossary=tmp_path / "a.tsv")
