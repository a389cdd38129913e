"""The peers. They run in a process and an environment of their own, and never import JAX."""
