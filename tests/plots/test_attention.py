import base64
import html

import numpy as np
import pytest

from flax_transformer import InputError
from flax_transformer.plots import attention_figure, attention_grid_figure
from flax_transformer.plots.attention import TITLES
from flax_transformer.plots.tokens import alone, each_readable, merge, readable

SOURCE = ["the", " cat", " saw", " the", " dog", "</s>"]
TARGET = ["猫", "看见", "狗", "</s>"]


def labels(axis):
    return [html.unescape(text) for text in axis["ticktext"]]


def unpack(array):
    shape = [int(size) for size in array["shape"].split(",")]
    return np.frombuffer(base64.b64decode(array["bdata"]), "<f4").reshape(shape)


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ([b"\xe7\x8c", b"\xab", b"!"], ["猫", "!"]),
        ([b"\xf0", b"\x9f", b"\x99", b"\x82"], ["🙂"]),
        ([b"\xe6\x88\x91\xe7", b"\x88\xb1", b"\xe7\x8c\xab"], ["我爱", "猫"]),
        ([b" \xe7", b"\x8c\xab"], ["猫"]),
        ([b"e", b"\xcc", b"\x81", b"t"], ["e\u0301", "t"]),
        ([c.encode() for c in "👩\u200d🔬x"], ["👩\u200d🔬", "x"]),
        ([b"\xe7\x8c", b"</s>"], ["(partial)", "</s>"]),
        ([b"<s>", b"\xab", b"a"], ["<s>", "(partial)", "a"]),
        ([b"<s>", "\u0301".encode()], ["<s>", "\u0301"]),
        ([b" ", b"\n", b"\x00", b""], ["(space)", "↵", "␣", "(space)"]),
    ],
)
def test_labels_are_whole_visible_characters(tokens, expected):
    assert readable(tokens).texts == expected


def test_a_part_of_a_character_is_numbered_in_a_sentence_and_spelled_out_alone():
    assert each_readable([b"\xe7\x8c", b"\xab", b"!"]) == ["猫 1/2", "猫 2/2", "!"]
    assert [alone(b"\xe7\x8c"), alone(" 猫".encode())] == [r"\xe7\x8c", "猫"]


def test_merging_adds_columns_and_averages_rows():
    split = readable([b"\xe7\x8c", b"\xab", b"!"])
    weights = np.array([[0.1, 0.2, 0.7], [0.5, 0.4, 0.1], [0.0, 0.2, 0.8]])
    np.testing.assert_allclose(merge(weights, split, split), [[0.6, 0.4], [0.2, 0.8]])


def test_it_opens_on_the_last_layers_mean_cross_attention(make_maps):
    maps = make_maps(SOURCE, TARGET)
    figure = attention_figure(*maps)
    (shown,) = [trace for trace in figure.data if trace.visible]
    np.testing.assert_allclose(shown.z, maps[3]["cross"][-1].mean(0), atol=1e-6)
    assert labels(figure.layout.xaxis) == ["the", "cat", "saw", "the", "dog", "</s>"]
    assert labels(figure.layout.yaxis) == TARGET
    assert "attends to source" in figure.layout.xaxis.title.text


def test_selectors_reach_every_layer_and_head_of_unequal_stacks(make_maps):
    maps = make_maps(SOURCE, TARGET, layers=3, decoder_layers=2)
    layers, heads = attention_figure(*maps).layout.updatemenus
    buttons = {button.label: button.args for button in layers.buttons}
    assert len(buttons) == 3 + 2 + 2
    for kind, weights in maps[3].items():
        for layer, expected in enumerate(weights, 1):
            found = [unpack(head) for head in buttons[f"{TITLES[kind]}, layer {layer}"][0]["z"]]
            np.testing.assert_allclose(found, [expected.mean(0), *expected], atol=1e-6)
    assert labels(buttons["Decoder self-attention, layer 1"][1]["yaxis"]) == [
        "<s>",
        "猫",
        "看见",
        "狗",
    ]
    assert heads.buttons[2].label == "Head 2"
    assert list(heads.buttons[2].args[0]["visible"]) == [False, False, True, False]


def test_the_grid_has_a_tile_for_each_head_and_each_mean(make_maps):
    maps = make_maps(SOURCE, TARGET)
    tiles = attention_grid_figure(*maps, kind="encoder").data
    assert len({(tile.x0, tile.y0) for tile in tiles}) == 2 * (3 + 1)
    np.testing.assert_allclose(tiles[-1].z / 100, maps[3]["encoder"][1, 2], atol=0.0051)


def test_padded_weights_are_refused(make_maps):
    source, *rest = make_maps(SOURCE, TARGET)
    with pytest.raises(InputError, match="without padding"):
        attention_figure(source[:-1], *rest)
