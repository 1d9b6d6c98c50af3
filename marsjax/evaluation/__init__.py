"""The evaluator that training and `marsjax evaluate` share, and its statistics. No JAX."""
