"""Mutate right ports, and count the wrong ones that the port checker lets through."""
