"""Packs search results into the prompts of System 1's readers."""

from collections.abc import Callable, Sequence

SEPARATOR = "\n\n"


def pack_bins(results: Sequence[str], size: Callable[[str], int], budget: int) -> list[str]:
    """First Fit Decreasing. Every bin has `size(bin) <= budget`.

    A result too long for any bin is cut to fit, and has a bin of its own. The search's ranking is
    kept within a bin, and the bins come in the order of their best results.
    """
    sizes = [size(result) for result in results]
    cut, bins = {}, list[list[int]]()

    def text(members: list[int]) -> str:
        return SEPARATOR.join(results[index] for index in sorted(members))

    for index in sorted(range(len(results)), key=lambda i: -sizes[i]):
        if sizes[index] > budget:
            cut[index] = _longest_prefix(results[index], size, budget)
            continue
        for members in bins:
            # The sum spares most measurements. It cannot decide, as tokens merge across a join.
            room = sum(sizes[i] for i in members) + sizes[index] <= budget
            if room and size(text([*members, index])) <= budget:
                members.append(index)
                break
        else:
            bins.append([index])
    by_best = cut | {min(members): text(members) for members in bins}
    return [by_best[index] for index in sorted(by_best)]


def _longest_prefix(text: str, size: Callable[[str], int], budget: int) -> str:
    fits, too_long = 0, len(text)
    while too_long - fits > max(1, fits // 100):  # within 1%, since each try encodes it again
        middle = (fits + too_long) // 2
        fits, too_long = (middle, too_long) if size(text[:middle]) <= budget else (fits, middle)
    return text[:fits]
