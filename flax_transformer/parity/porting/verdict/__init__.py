"""Decide whether a port is right. Nothing here depends on the diagnosis."""
