"""`marsjax plan`, from a checkout: python launch/plan.py --flagfile=mars_8b --topology=v6e-32"""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    from marsjax.cli import launch

    launch("plan")
