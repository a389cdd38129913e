"""Numbers are the model's to write, since it may rightly convert them. This only checks them."""

import regex

NUMBER = regex.compile(r"(?:(?<![\w.\-−])[\-−])?\d++(?:[.,:]\d++)*+")
GROUPING = regex.compile(r"(?<=\d)[.,\s'’](?=\d{3}(?!\d))")  # 1,000 and 1.000 are both 1000


def unmatched_numbers(source: str, translation: str) -> list[str]:
    """The source's numbers that the translation lacks. One digit is as good as a word."""
    wanted = [number for number in NUMBER.findall(GROUPING.sub("", source)) if len(number) > 1]
    if not wanted:
        return []
    written = set(map(_plain, NUMBER.findall(GROUPING.sub("", translation))))
    return [number for number in wanted if _plain(number) not in written]


def _plain(number: str) -> str:
    """With ASCII digits, and one sign for all that may stand between them."""
    digits = regex.sub(r"\d", lambda digit: str(int(digit[0])), number)
    return regex.sub("[,:]", ".", digits).replace("−", "-")
