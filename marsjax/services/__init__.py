"""Calls out of this process: HTTP services and their cache, remote models, workers. No JAX."""
