"""The mistakes in calling a tokenizer that would otherwise give a plausible result."""

from collections.abc import Sequence
from operator import index

from flax_transformer.data.summary import excerpt
from flax_transformer.errors import InputError


def check_texts(texts: Sequence[str]) -> None:
    if isinstance(texts, str):
        raise InputError(f"encode takes a list of texts, such as [{excerpt(texts)}]")


def checked_ids(ids: Sequence[int], vocab_size: int) -> list[int]:
    try:
        listed = list(map(index, ids.tolist() if hasattr(ids, "tolist") else ids))
    except TypeError:
        raise InputError(
            f"decode takes the ids of one text, in one row; not {excerpt(ids)}"
        ) from None
    if outside := [id for id in listed if not 0 <= id < vocab_size]:
        raise InputError(f"the vocabulary's ids are 0 to {vocab_size - 1}, not {outside[0]}")
    return listed
