"""Task files, generated tasks and the order in which they are met. No JAX."""
