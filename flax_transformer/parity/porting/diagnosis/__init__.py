"""Explain a failed verdict: find the first layer that differs, and the cause."""
