"""The runtime under a system: context, groups, journal and chat tokens. No JAX."""
