from pathlib import Path

import pytest
from lxml import html

import flax_transformer as ft
from flax_transformer.text.documents import decode

PAGE = (Path(__file__).parent / "cases/page.html").read_text("utf-8")


def test_a_sentence_is_whole_across_its_inline_elements(segments):
    assert segments(PAGE, "html") == [
        *("My house", "I like ·red· cars and ·old books·.", "Tom & Mary are friends.\xa0"),
        *("Cats", "Dogs", "A big dog", "Go home", "Please run · now."),
    ]


def test_the_links_of_a_menu_are_not_one_sentence(segments):
    assert segments('<nav><a href="a">Home</a> | <a>Our <b>team</b></a></nav>', "html") == [
        "Home",
        "Our ·team·",
    ]


def test_a_model_that_copies_gives_the_same_page(rewrite):
    assert rewrite(PAGE, "html", str) == PAGE.replace("&nbsp;", "&#160;")


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("a <B CLASS=x>b<br>c</B>", "A <B CLASS=x>B<br>C</B>"),
        ("<p>\r\n  a\r\n  b\r\n</p>\r\n", "<p>\r\n  A B\r\n</p>\r\n"),
        ("<p>1 < 2 &amp; caf&eacute; &#x61; &lt;b&gt;", "<p>1 &lt; 2 &amp; CAFÉ A &lt;B&gt;"),
        ("<p>a <!-- b --> c <?php d ?></p>", "<p>A <!-- b --> C <?php d ?></p>"),
        (
            "<pre>a\n <b>b</b></pre>c<textarea>d</textarea>",
            "<pre>a\n <b>b</b></pre>C<textarea>d</textarea>",
        ),
        ('<script>a = "<p>b</p>"</script>', '<script>a = "<p>b</p>"</script>'),
        (
            'a <i translate="no" title="b">c <i>d</i></i> e',
            'A <i translate="no" title="b">c <i>d</i></i> E',
        ),
        (
            "<div translate=NO>a<p translate=yes>b</p>c</div>d",
            "<div translate=NO>a<p translate=yes>B</p>c</div>D",
        ),
        ('<li class="x notranslate">a<li>b', '<li class="x notranslate">a<li>B'),
        ("<p>a <?php echo $a->b; ?> c <%= d > e %>", "<p>A <?php echo $a->b; ?> C <%= d > e %>"),
        ('<img alt="a <?= f("b") ?>"><?php\n$c->d;', '<img alt="A <?= f("b") ?>"><?php\n$c->d;'),
        ("<p>a&#160;b ?c=1&copy=2 &copy 3", "<p>A&#160;B ?C=1&amp;COPY=2 © 3"),
        ("<p translate=no>a<p>b", "<p translate=no>a<p>B"),
        ("<b>a <i>b</b> c</i> d", "<b>A <i>B</b> C</i> D"),
        ("<a href=u>a<div>b</div>c</a>", "<a href=u>A<div>B</div>C</a>"),
        (
            "<img data-alt='a' src='alt=b' ALT='c \"d\"' title=e/>",
            "<img data-alt='a' src='alt=b' ALT='C &quot;D&quot;' title=\"E/\">",
        ),
        (
            'a <img alt=""> <abbr title="b &amp; c">d</abbr>',
            'A <img alt=""> <abbr title="B &amp; C">D</abbr>',
        ),
        ("<svg><text>a</text><path/></svg><p>b", "<svg><text>a</text><path/></svg><p>B"),
        ("<p>{% if a > b %}hi {{ user }}{% endif %}", "<p>{% if a > b %}HI {{ user }}{% endif %}"),
        (
            "<p>{n, plural, one {# cat} other {# cats}}",
            "<p>{n, plural, one {# CAT} other {# CATS}}",
        ),
        (
            "<p>{n, plural,\n one {<b>#</b> cat} other {<b>#</b> caf&#233;s}}",
            "<p>{n, plural,\n one {<b>#</b> CAT} other {<b>#</b> CAFÉS}}",
        ),
    ],
)
def test_only_the_prose_changes(rewrite, source, expected):
    assert rewrite(source, "html") == expected


@pytest.mark.parametrize("seed", range(20))
def test_what_a_model_writes_never_becomes_markup(rewrite, hostile, seed):
    def shape(text):
        return [(it.tag, it.keys(), it.get("href"), len(it)) for it in html.fromstring(text).iter()]

    assert shape(rewrite(PAGE, "html", hostile(seed))) == shape(PAGE)


def test_a_declared_encoding_is_read_and_then_declared_as_utf8():
    page = '<meta http-equiv=content-type content="text/html; charset={}"><p>“café”'
    assert decode(page.format("ISO-8859-1").encode("cp1252"), "html") == page.format("UTF-8")


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("Press <button>Save</button> or <my-x>go</my-x>.", ["Press ·Save· or ·go·."]),
        ("<button>Yes</button> <button>No</button> <a>Help</a>", ["Yes", "No", "Help"]),
        ("<label>I accept <a>this</a></label><label>No</label>", ["I accept ·this·", "No"]),
        ("I like <ruby>漢<rt>kan</rt></ruby> a lot.", ["I like ·漢·· a lot."]),
    ],
)
def test_a_control_is_part_of_the_sentence_around_it(segments, source, expected):
    assert segments(source, "html") == expected


def test_choices_that_nest_without_end_are_refused(rewrite):
    with pytest.raises(ft.InputError, match="nests more than 20"):
        rewrite("{a, plural, " * 666, "html")
