"""Reads tasks and corpora from users' files, generates toy ones, and orders tasks. No JAX."""
