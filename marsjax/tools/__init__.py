"""The tools that a system may call: search and Python. No JAX."""
