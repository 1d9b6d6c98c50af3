"""Packs search results into the prompts of System 1's readers."""

from collections.abc import Callable, Sequence

SEPARATOR = "\n\n"


def pack_bins(results: Sequence[str], size: Callable[[str], int], budget: int) -> list[str]:
    """Returns the results joined into bins with `size(bin) <= budget`, by First Fit Decreasing.

    A result too long for any bin is cut to fit, and has a bin of its own. The search's ranking is
    kept within a bin, and the bins come in the order of their best results.
    """
    sizes = [size(result) for result in results]
    bins: list[list[int]] = []
    texts_by_best_rank: dict[int, str] = {}

    def joined(ranks: list[int]) -> str:
        return SEPARATOR.join(results[rank] for rank in sorted(ranks))

    def fits(ranks: list[int]) -> bool:
        # The sum spares most measurements. It cannot decide, as tokens merge across a join.
        return sum(sizes[rank] for rank in ranks) <= budget and size(joined(ranks)) <= budget

    for rank in sorted(range(len(results)), key=lambda rank: -sizes[rank]):
        if sizes[rank] > budget:
            texts_by_best_rank[rank] = _longest_prefix(results[rank], size, budget)
            continue
        for ranks in bins:
            if fits([*ranks, rank]):
                ranks.append(rank)
                break
        else:
            bins.append([rank])
    for ranks in bins:
        texts_by_best_rank[min(ranks)] = joined(ranks)
    return [texts_by_best_rank[rank] for rank in sorted(texts_by_best_rank)]


def _longest_prefix(text: str, size: Callable[[str], int], budget: int) -> str:
    """Returns about the longest prefix of `text` that fits the budget, by bisection."""
    fits, too_long = 0, len(text)
    while too_long - fits > max(1, fits // 100):  # within 1%, since each try encodes it again
        middle = (fits + too_long) // 2
        if size(text[:middle]) <= budget:
            fits = middle
        else:
            too_long = middle
    return text[:fits]
