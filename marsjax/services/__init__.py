"""Clients of what runs outside this process: HTTP services, models and workers. No JAX."""
