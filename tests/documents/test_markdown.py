from pathlib import Path

import pytest
import yaml
from markdown_it import MarkdownIt

from flax_transformer.text.spans import SLOT

GUIDE = (Path(__file__).parent / "cases/guide.md").read_text("utf-8")
RICH = """\
Setext *title*
==============

> - A **bold _and slanted_ [link](<a b> "Its title")**, `x`, `y` and ~~no~~ more,
>   then a break\\
>   and [a name][id], [id] and ![an *image*](i.png).

| One `a\\|b` | **Two** |
|:-|-:|
| three | [four](u) |

## Closed heading ##

[id]: https://example.com 'The title'
"""


def test_a_sentence_is_whole_across_its_markup_and_wraps(segments):
    assert segments(GUIDE, "md") == [
        *("My first book", "How to open the door"),
        "I want to go to the station with my friend tomorrow morning.",
        "Read ·the book· and run · today. This is ·very· important.",
        *("Name", "Price", "apple", "I like cats.", "I like dogs.", "Open the window."),
        *("He is my friend.", "A red car"),
    ]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("# Title {#own-id}\n", "# TITLE {#own-id}\n"),
        ("- [x] done\n- [ ] to do", "- [x] DONE\n- [ ] TO DO"),
        ("> 1. one\n>    two  \n>    three\n", "> 1. ONE TWO  \n>    THREE\n"),
        ("\ufeff# a\r\n\r\nb\r\nc\r\n", "\ufeff# A\r\n\r\nB C\r\n"),
        ("a\n\n    code\n\n~~~\ncode\n~~~\n", "A\n\n    code\n\n~~~\ncode\n~~~\n"),
        ("-\ta\n\n\tb\n", "-\tA\n\n\tB\n"),
        ("a `` x`y `` &amp; b &lt;c&gt; \\*d", "A `` x`y `` & B \\<C> \\*D"),
        ("see [docs] or [docs][]\n\n[docs]: u", "SEE [DOCS][docs] OR [DOCS][docs]\n\n[docs]: u"),
        ('[a](u_(1) "say \\"b\\"")', '[A](u_(1) "SAY \\"B\\"")'),
        (
            "[![logo](l.png)](home)\n[![ci](c.png)](ci)",
            "[![LOGO](l.png)](home) [![CI](c.png)](ci)",
        ),
        (
            "at <https://a.b/_c_> or https://a.b/_d?e&amp;f.",
            "AT <https://a.b/_c_> OR https://a.b/_d?e&amp;f.",
        ),
        ("a[^note] b\n\n[^note]: note\n\n    more", "A[^note] B\n\n[^note]: NOTE\n\n    MORE"),
        ("if $a_b$ costs $5 or $6\n\n$$\nx\n$$", "IF $a_b$ COSTS $5 OR $6\n\n$$\nx\n$$"),
        ('a [b]({{ site.url }}/c "d") e', 'A [B]({{ site.url }}/c "D") E'),
        ('![a](/{% b c %}.png) [d]({{< ref "e" >}})', '![A](/{% b c %}.png) [D]({{< ref "e" >}})'),
        ("[a]\n\n[a]: {{ site.url }}/b", "[A][a]\n\n[a]: {{ site.url }}/b"),
        ("see [@smith, p. 3] or [@ann](b)", "SEE [@smith, p. 3] OR [@ANN](b)"),
        ("> [!NOTE]\n> read it", "> [!NOTE]\n> READ IT"),
        (":::tip\nread it\n:::", ":::tip\nREAD IT\n:::"),
        ("hi {{ page.user_name }} :smile: [[Page]]", "HI {{ page.user_name }} :smile: [[Page]]"),
        ("hit <kbd>Ctrl</kbd> <b title=x>now</b>", 'HIT <kbd>Ctrl</kbd> <b title="X">NOW</b>'),
        ('a <span translate="no">*b*</span> c', 'A <span translate="no">*b*</span> C'),
        ('<div translate="no">\n\na\n\n</div>\n\nb', '<div translate="no">\n\na\n\n</div>\n\nB'),
        ("<details><summary>a</summary>\n\nb\n", "<details><summary>A</summary>\n\nB\n"),
        ("<!-- a\n\nb -->\nc", "<!-- a\n\nb -->\nC"),
        ("a | a\n-|-\n| | a \\| `b\\|c` |", "A | A\n-|-\n| | A \\| `b\\|c` |"),
        (
            "---\nlayout: post\ntitle: 'a'  # b\n---\nc",
            '---\nlayout: post\ntitle: "A"  # b\n---\nC',
        ),
        ("---\nsummary: >\n  a\n  b\ntags: [c]\n---\n", '---\nsummary: "A B"\ntags: [c]\n---\n'),
        ('+++\ntitle = "a"\n+++\nb', '+++\ntitle = "a"\n+++\nB'),
        ("---\nsome text\n\n---\n", "---\nSOME TEXT\n\n---\n"),
        ("a https://b.de/Köln_Hbf?c=[2] d", "A https://b.de/Köln_Hbf?c=[2] D"),
        ("---\nmy key: a\nlayout: b\n---\nc", "---\nmy key: a\nlayout: b\n---\nC"),
        (
            "a \\(x + y\\) \\[so be it\\]\n\n\\[ x = a \\]",
            "A \\(x + y\\) \\[SO BE IT\\]\n\n\\[ x = a \\]",
        ),
        (
            "a\n{% highlight c %}\nb\n\nc\n{% endhighlight %}\nd",
            "A\n{% highlight c %}\nb\n\nc\n{% endhighlight %}\nD",
        ),
        (
            "{{< highlight c >}}\nb\n{{< /highlight >}}\nd",
            "{{< highlight c >}}\nb\n{{< /highlight >}}\nD",
        ),
        (
            "import {\n a\n} from './a';\n\nimport tea from here",
            "import {\n a\n} from './a';\n\nIMPORT TEA FROM HERE",
        ),
        ("a __init__.py <%= b %> <?php $c->d ?>", "A __init__.py <%= b %> <?php $c->d ?>"),
        ("term\n: a\n  b\n: c", "TERM\n: A B\n: C"),
        ("", ""),
    ],
)
def test_only_the_prose_changes(rewrite, source, expected):
    assert rewrite(source, "md") == expected


def shape(text):
    """The tags that a renderer writes, with their code and targets."""
    from lxml import html

    page = MarkdownIt().enable(["table", "strikethrough"]).render(text)
    return [
        (it.tag, it.get("href"), it.get("src"), it.text if it.tag == "code" else len(it))
        for it in html.fromstring(page).iter()
    ]


@pytest.mark.parametrize("seed", range(40))
def test_what_a_model_writes_never_becomes_markup(rewrite, hostile, seed):
    assert shape(rewrite(RICH, "md", hostile(seed))) == shape(RICH)
    _, front, body = rewrite(GUIDE, "md", hostile(seed)).split("---\n", 2)
    assert shape(body) == shape(GUIDE.split("---\n", 2)[2])
    assert "z" in yaml.safe_load(front)["title"]


@pytest.mark.parametrize(
    ("source", "words", "expected"),
    [
        ("**Note:** a", ["", "注意：", "甲"], "**注意：** 甲"),
        ("a _b_ c", ["甲", "乙", "丙"], "甲 _乙_ 丙"),
        ("a *b* c", ["x", " y ", "z"], "x<em> y </em>z"),
        ("a `b` `c`", ["甲", "", ""], "甲`b` `c`"),
        ("a https://b.c d", ["甲", "乙"], "甲 https://b.c 乙"),
    ],
)
def test_markup_still_works_beside_its_new_neighbours(rewrite, source, words, expected):
    def translate(segment):
        return "".join(map("".join, zip(words, [*SLOT.findall(segment), ""], strict=True)))

    assert rewrite(source, "md", translate) == expected
