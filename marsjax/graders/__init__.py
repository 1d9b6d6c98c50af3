"""Graders, which turn an answer into a reward. No JAX."""
