"""A run as one HTML page, and as scalars for TensorBoard. No JAX."""
