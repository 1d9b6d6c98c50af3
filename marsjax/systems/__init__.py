"""The built-in systems, written on the public interface. No JAX."""
