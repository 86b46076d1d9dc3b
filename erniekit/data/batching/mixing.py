"""Mix sources: how many rows each gives to an epoch, and in which order they come."""

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from erniekit.errors import ConfigError

MAX_EPOCH_SAMPLES = 1_000_000_000
#: Weights may make an epoch this long, or this many times as long as the data.
_ALWAYS_ALLOWED, _MAX_OVERSAMPLING = 20_000_000, 100


def random_state(*key: int) -> np.random.RandomState:
    """Seed a generator by a key. Unlike Generator, RandomState is frozen across NumPy releases."""
    return np.random.RandomState(np.random.MT19937(np.random.SeedSequence([len(key), *key])))


def quotas(sizes: Sequence[int], weights: Sequence[float | None], strategy: str) -> list[int]:
    """Return each source's rows per epoch. Sources of 10 and 100 rows, weighted 1:3, give

    concat 10, 100     random 28, 82     interleave_under 10, 30     interleave_over 33, 100
    """
    if strategy == "concat" or None in weights:
        return list(sizes)
    shares = [
        Fraction(str(weight)) if size else Fraction(0) for size, weight in zip(sizes, weights)
    ]
    if strategy == "random":
        exact = [share * sum(sizes) / sum(shares) for share in shares]
        counts = [math.floor(amount) for amount in exact]
        by_remainder = sorted(range(len(exact)), key=lambda source: counts[source] - exact[source])
        for source in by_remainder[: sum(sizes) - sum(counts)]:
            counts[source] += 1
        return counts
    used_up = [size / share for size, share in zip(sizes, shares) if share]
    scale = min(used_up) if strategy == "interleave_under" else max(used_up)
    counts = [round(share * scale) for share in shares]
    limit = min(MAX_EPOCH_SAMPLES, max(_ALWAYS_ALLOWED, _MAX_OVERSAMPLING * sum(sizes)))
    if sum(counts) > limit:
        raise ConfigError(
            f"These weights make an epoch of {sum(counts):,} rows, over the limit of "
            f"{limit:,}. Bring them closer, or use mix_strategy: random."
        )
    return counts


def epoch_order(
    members: Sequence[NDArray[np.int64]],
    counts: Sequence[int],
    *,
    seed: int,
    epoch: int,
    shuffle: bool,
    interleave: bool,
) -> NDArray[np.int64]:
    """Return an epoch's sample ids. No row is repeated before all rows of its source are used."""
    drawn = []
    for source, (ids, count) in enumerate(zip(members, counts)):
        rounds, rest = divmod(count, max(len(ids), 1))
        if shuffle and rest:
            extra = random_state(seed, epoch, 0, source).permutation(len(ids))[:rest]
        else:
            extra = (epoch * rest + np.arange(rest)) % max(len(ids), 1)
        drawn.append(np.concatenate([np.tile(ids, rounds), ids[extra]]))
    order = np.concatenate(drawn)
    if shuffle:
        random_state(seed, epoch).shuffle(order)
    elif interleave:
        progress = np.concatenate([(np.arange(len(ids)) + 0.5) / max(len(ids), 1) for ids in drawn])
        order = order[np.argsort(progress, kind="stable")]
    return order


def grouped(order: NDArray[np.int64], keys: NDArray[np.uint64], size: int) -> NDArray[np.int64]:
    """Bring samples with the same key together, `size` at a time. A key of 0 joins no group.

    The groups keep a random order: each stands at the place of one of its members.
    """
    by_key = np.argsort(keys, kind="stable")
    nth = np.arange(len(keys)) - np.searchsorted(keys[by_key], keys[by_key])
    opens_group = (nth % size == 0) | (keys[by_key] == 0)
    firsts = np.flatnonzero(opens_group)
    # The first member's place would put all groups before the samples that have no group.
    leaders = firsts + by_key[firsts] % np.diff(firsts, append=len(keys))
    places = by_key[leaders][np.cumsum(opens_group) - 1]
    return order[by_key[np.argsort(places, kind="stable")]]
