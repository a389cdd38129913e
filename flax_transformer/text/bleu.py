"""BLEU and chrF, by sacreBLEU, with the tokenizer that suits the script."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, cast

from flax_transformer.errors import note, warn

HAN = re.compile("[\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff]")
# Japanese kana, Thai, Lao, Tibetan, Burmese and Khmer
OTHER_UNSPACED = re.compile("[\u3040-\u30ff\u0e00-\u109f\u1780-\u17ff]")
# sacreBLEU's own tokenizers for these need MeCab and a dictionary.
NEED_MECAB = {
    "Japanese": ("[\u3040-\u30ff]", "ja-mecab"),
    "Korean": ("[\uac00-\ud7a3]", "ko-mecab"),
}
RESAMPLES = 1000
MOST_DRAWS = 20_000_000  # of sentences; sacreBLEU holds all resamples in memory at once


@dataclass(frozen=True)
class Evaluation:
    bleu: float
    bleu_interval: tuple[float, float]  # 95%, by resampling the sentences
    chrf: float
    chrf_plus_plus: float
    exact: float  # the share of translations that equal their reference
    signature: str  # how BLEU was computed
    translations: list[str] = field(repr=False)
    against_bleu: float | None = None
    p_value: float | None = None  # of so large a gap between the two, if they were equally good


def bleu_tokenizer(texts: Sequence[str]) -> str:
    """Scripts without spaces need their own: split at spaces, they score near 0."""
    text = "".join(texts[:: len(texts) // 2000 + 1])
    han, other = len(HAN.findall(text)), len(OTHER_UNSPACED.findall(text))
    if han + other <= 0.2 * sum(map(str.isalpha, text)):
        return "13a"
    return "char" if other > 0.2 * han else "zh"


def bleu(translations: Sequence[str], references: Sequence[str]) -> tuple[float, str]:
    """The corpus's score, and the signature that says how it was computed."""
    from sacrebleu import BLEU

    metric = BLEU(tokenize=bleu_tokenizer(references), force=True)
    score = metric.corpus_score(_composed(translations), [_composed(references)]).score
    return score, str(metric.get_signature())


def length_ratio(translations: Sequence[str], references: Sequence[str]) -> float:
    """In the tokens that BLEU's brevity penalty counts: words, or characters of unspaced text."""
    from sacrebleu import BLEU

    metric = BLEU(tokenize=bleu_tokenizer(references), force=True)
    return metric.corpus_score(translations, [references]).ratio


def chrf(translations: Sequence[str], references: Sequence[str]) -> float:
    from sacrebleu import CHRF

    return CHRF().corpus_score(_composed(translations), [_composed(references)]).score


def evaluate(
    translations: Sequence[str], references: Sequence[str], against: Sequence[str] | None = None
) -> Evaluation:
    """`against` are another system's translations, for the paired bootstrap test."""
    from sacrebleu import BLEU, CHRF
    from sacrebleu.significance import PairedTest

    found, wanted = _composed(translations), _composed(references)
    tokenizer = bleu_tokenizer(wanted)
    _give_caveats(found, wanted, tokenizer)
    systems: list[tuple[str, Sequence[str]]] = [("ours", found)]
    systems += [] if against is None else [("other", _composed(against))]
    resamples = min(RESAMPLES, max(MOST_DRAWS // len(found), 100))
    metrics = {"BLEU": BLEU(tokenize=tokenizer, force=True)}
    signatures, results = PairedTest(systems, metrics, [wanted], "bs", resamples)()
    ours, *other = cast(list[Any], results["BLEU"])
    score, margin = float(ours.score), float(ours.ci)
    return Evaluation(
        bleu=score,
        bleu_interval=(max(score - margin, 0.0), max(min(score + margin, 100.0), score)),
        chrf=chrf(found, wanted),
        chrf_plus_plus=CHRF(word_order=2).corpus_score(found, [wanted]).score,
        exact=fmean(a.split() == b.split() for a, b in zip(found, wanted, strict=True)),
        signature=str(signatures["BLEU"]),
        translations=list(translations),
        against_bleu=other[0].score if other else None,
        # sacreBLEU counts only the gaps that are larger, so it would call no gap significant.
        p_value=(other[0].p_value if other[0].score != score else 1.0) if other else None,
    )


def _composed(texts: Sequence[str]) -> list[str]:
    return [unicodedata.normalize("NFC", text) for text in texts]


def _give_caveats(translations: list[str], references: list[str], tokenizer: str) -> None:
    """sacreBLEU's own warning about tokenized text goes to a log, and names an option we lack."""
    ends = max(sum(text.endswith(" .") for text in side) for side in (translations, references))
    if ends >= min(100, len(references) / 2):
        warn(
            f"{ends:,} lines end in a tokenized period (' .'); sacreBLEU expects detokenized "
            "text, so this score does not compare with scores on such text"
        )
    for language, (letters, usual) in NEED_MECAB.items():
        if sum(bool(re.search(letters, text)) for text in references) > len(references) / 2:
            note(
                f"sacreBLEU's tokenizer for {language} is {usual}, but this BLEU uses {tokenizer}; "
                f"to compare with published scores, give --hypotheses to sacrebleu -tok {usual}"
            )
