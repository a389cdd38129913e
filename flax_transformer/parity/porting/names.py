"""What the names of two tensors say about whether they belong together."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping

_SPELLINGS = {
    r"_(\d+)\b": r".\1",
    r"\b(kernel|scale|embedding)$": "weight",
    r"\brunning_(mean|var)$": r"\1",
    r"parametrizations\.weight\.original0$": "weight_g",
    r"parametrizations\.weight\.original1$": "weight_v",
    r"^(params|batch_stats)\.": "",
}
_PARTS = {"q": "w?q|query|queries", "k": "w?k|keys?", "v": "w?v|values?", "g": "gate", "u": "up"}
_FUSED = {"qkv": r"qkv|query_key_value|c_attn|in_proj_(weight|bias)", "kv": "kv", "gu": "gate_up"}


def namesakes(port: Mapping[str, int], original: Mapping[str, int]) -> dict[str, str]:
    """For a Flax path, the one PyTorch name that ends as it does. Both come with their sizes."""
    mine, theirs = _endings(port), _endings(original)
    pairs: dict[str, str] = {}
    for ending in sorted(mine.keys() & theirs.keys(), key=lambda ending: (-len(ending), ending)):
        (path, *rivals), (name, *others) = mine[ending], theirs[ending]
        if not rivals and not others and path not in pairs and name not in pairs.values():
            pairs[path] = name
    return pairs


def _endings(sizes: Mapping[str, int]) -> dict[tuple, set[str]]:
    """The names by their size and their last words, which must say more than `0.weight`."""
    found = defaultdict(set)
    for name, size in sizes.items():
        spelled = name
        for pattern, replacement in _SPELLINGS.items():
            spelled = re.sub(pattern, replacement, spelled)
        words = ["^", *spelled.split(".")]
        for start in range(len(words)):
            if start == 0 or not all(map(str.isdigit, words[start:-1])):
                found[size, *words[start:]].add(name)
    return found


def exchanged(chosen: Mapping[str, str], named: Mapping[str, str]) -> list[str]:
    """The paths that have taken one another's namesakes.

    Layers that are only numbered differently, as 0, 1, 2 against 0, 2, 4, form no such circle.
    """
    paths = [path for path in named if chosen.get(path, named[path]) != named[path]]
    while True:
        inside = [path for path in paths if chosen[path] in map(named.get, paths)]
        if inside == paths:
            return paths
        paths = inside


def parts(name: str) -> str:
    """The parts that a name gives its layer: q, k, v, g for gate and u for up, or several fused."""
    ending = ".".join(name.lower().split(".")[-2:])
    if fused := [letters for letters, form in _FUSED.items() if re.search(form, ending)]:
        return fused[0]
    words = re.findall("[a-z]+", ending.removesuffix("weight_v"))
    found = [part for part, form in _PARTS.items() if any(re.fullmatch(form, w) for w in words)]
    return found[0] if len(found) == 1 else ""


def is_under(name: str, prefixes: Collection[str]) -> bool:
    """Whether a prefix names this tensor or a layer above it, with dots or with slashes."""
    forms = (name, re.sub(r"^(params|batch_stats)\.", "", name))
    dotted = (prefix.replace("/", ".") for prefix in prefixes)
    return any(form == p or form.startswith((f"{p}.", f"{p}[")) for p in dotted for form in forms)
