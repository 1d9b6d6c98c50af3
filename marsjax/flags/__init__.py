"""From a command line to config dataclasses: flags, flag files and users' modules. No JAX."""
