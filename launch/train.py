"""`marsjax train`, from a checkout: python launch/train.py --flagfile=configs/puzzles.flags"""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    from marsjax.cli import launch

    launch("train")
