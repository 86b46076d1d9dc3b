"""Sequence packing by best-fit decreasing, which charges a shared prefix once per pack."""

from bisect import bisect_left, insort
from collections.abc import Sequence

from erniekit.data.samples.builder import common_length
from erniekit.data.tokenization.vocabulary import Ids

# Pieces are kept together for a prefix this much longer than what they share with the rest.
# Less, such as a common first word, would only make packs lumpier and less random.
MIN_GAIN = 8
_MAX_LEVELS = 12
_POOR_FILL = 0.9

#: Pieces in layout order, and the positions that they take together.
_Bundle = tuple[int, list[int]]


def pack(
    sizes: Sequence[int], prefixes: Sequence[Ids] | None, capacity: int, chains: bool
) -> tuple[list[list[int]], list[int]]:
    """Return the pieces of each pack, and what each piece shares with the one before it.

    Pieces form a tree by their prefixes. Each subtree is packed by itself, and its packs, full or
    not, are the items of the level above. So rows with the same system prompt end up together,
    and the leftovers of different prompts still share a pack. With `chains`, the pieces of a
    subtree that is too deep for that, such as the turns of a long conversation, follow each other
    in order.
    """
    if prefixes is None:
        items = [(size, [piece]) for piece, size in enumerate(sizes)]
        shared = [0] * len(sizes)
        return [pieces for _, pieces in _best_fit(items, 0, capacity, shared)], shared

    order, common = sort_by_prefix(prefixes)

    def subtree(start: int, end: int, levels: int, shared: list[int]) -> list[_Bundle]:
        depth = min(common[start + 1 : end], default=0)
        cuts = [n for n in range(start + 1, end) if not levels or common[n] < depth + MIN_GAIN]
        is_deep = not levels and end - start < len(sizes)
        if chains and is_deep and max(common[start + 1 : end]) >= depth + MIN_GAIN:
            return _best_fit(chained(start, end, shared), depth, capacity, shared)
        items: list[_Bundle] = []
        for first, after in zip([start, *cuts], [*cuts, end]):
            if after - first == 1:
                items.append((sizes[order[first]], [order[first]]))
            else:
                items += subtree(first, after, levels - 1, shared)
        return _best_fit(items, depth, capacity, shared)

    def chained(start: int, end: int, shared: list[int]) -> list[_Bundle]:
        bundles: list[_Bundle] = []
        for piece, saved in zip(order[start:end], common[start:end]):
            if bundles and (size := bundles[-1][0] + sizes[piece] - saved) <= capacity:
                bundles[-1][1].append(piece)
                bundles[-1], shared[piece] = (size, bundles[-1][1]), saved
            else:
                bundles.append((sizes[piece], [piece]))
        return bundles

    def attempt(levels: int) -> tuple[list[_Bundle], list[int]]:
        shared = [0] * len(sizes)
        return subtree(0, len(sizes), levels, shared), shared

    packs, shared = attempt(_MAX_LEVELS)
    # Large bundles with short prefixes can waste more room than they save.
    if sum(size for size, _ in packs) < _POOR_FILL * capacity * (len(packs) - 1):
        packs, shared = min((packs, shared), attempt(0), key=lambda result: len(result[0]))
    return [pieces for _, pieces in packs], shared


def sort_by_prefix(prefixes: Sequence[Ids]) -> tuple[list[int], list[int]]:
    """Return the order in which pieces share most, and what each shares with the one before."""
    order = sorted(range(len(prefixes)), key=prefixes.__getitem__)
    in_order = [prefixes[piece] for piece in order]
    return order, [0, *map(common_length, in_order, in_order[1:])]


def _best_fit(items: list[_Bundle], depth: int, capacity: int, shared: list[int]) -> list[_Bundle]:
    """Pack by best-fit decreasing items that all begin with the same `depth` positions."""
    # Equal sizes go by their place in the shuffle, not by the spelling of their prefixes.
    items.sort(key=lambda item: (-item[0], item[1][0]))
    members: list[list[int]] = []
    open_packs: list[tuple[int, int]] = []  # (room, pack), in order.
    for size, pieces in items:
        tightest = bisect_left(open_packs, (size - depth, 0))
        if tightest == len(open_packs):
            room, number = capacity - size, len(members)
            members.append(pieces)
        else:
            room, number = open_packs.pop(tightest)
            room -= size - depth
            members[number] += pieces
            shared[pieces[0]] = depth
        insort(open_packs, (room, number))
    return [(capacity - room, members[number]) for room, number in open_packs]
