"""The same numbers sooner, on a CPU or a GPU. Tests hold each form here to the plain one."""
