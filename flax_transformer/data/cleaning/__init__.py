"""Find the bad pairs of a corpus with models that are learnt from that corpus alone."""
