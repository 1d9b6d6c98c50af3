"""`--system=research`: MARS's System 1 and System 2 (arXiv 2510.04935)."""

from marsjax.systems.research.system import Research

__all__ = ["Research"]
