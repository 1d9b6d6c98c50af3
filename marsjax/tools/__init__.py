"""Graders, and the processes that they run in. No JAX."""
