"""A translator is text handling over an engine, which searches and scores token ids."""

from flax_transformer.translator.translator import Translator

__all__ = ["Translator"]
