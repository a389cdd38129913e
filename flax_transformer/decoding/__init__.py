"""Plain greedy and beam search, and the likelihood of a translation. Token ids go in and out."""
