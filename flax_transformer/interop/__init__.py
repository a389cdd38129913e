"""Carry weights to and from PyTorch, transformers and CTranslate2."""
