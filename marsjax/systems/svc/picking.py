"""Which outputs of one stage feed the next."""

from collections.abc import Sequence

import numpy as np

STRATEGIES = ("adaptive", "balanced", "random", "weighted")


def pick(
    preferred: Sequence[bool], count: int, strategy: str, rng: np.random.Generator
) -> list[int]:
    """Returns up to `count` distinct indices. Too few of a wanted kind are made up from the rest.

    `adaptive` wants only preferred outputs, `balanced` and `weighted` as many of them as of the
    others, and `random` ignores the difference.
    """
    order = rng.permutation(len(preferred)).tolist()
    if strategy == "random":
        return order[:count]
    # An odd count's spare place goes to either kind.
    quota = count if strategy == "adaptive" else (count + int(rng.integers(2))) // 2
    wanted = [i for i in order if preferred[i]][:quota]
    wanted += [i for i in order if not preferred[i]][: count - quota]
    return [*wanted, *(i for i in order if i not in wanted)][:count]
