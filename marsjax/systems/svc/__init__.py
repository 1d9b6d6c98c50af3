"""`--system=svc`: MarsRL's Solver, Verifier and Corrector (arXiv 2511.11373)."""

from marsjax.systems.svc.system import SolverVerifierCorrector

__all__ = ["SolverVerifierCorrector"]
