"""Cached greedy and beam search, from text to text, and the scores of the result."""
