"""Held-out rows as prompts and references. They come from the index, so they are training's."""

import random
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from erniekit.data.index.dataset import Dataset, IndexedSource
from erniekit.data.pictures.stamps import OPENS, Sighting
from erniekit.data.samples.sampling import SampleMaker
from erniekit.data.text.replies import Reply

_SHOWN_TOKENS = 400

#: Each source, with the numbers of some of its samples.
Samples = list[tuple[IndexedSource, Any]]


class Example(NamedTuple):
    source: str
    place: str
    prompt: NDArray[Any]
    reference: Reply
    #: The reference's tokens, with its reasoning and its stop token.
    answer_length: int
    #: False for a call that comes before the row's last answer.
    is_last: bool
    pictures: Sequence[Sighting] = ()


def examples_of(
    source: IndexedSource, samples: Iterable[int], maker: SampleMaker, *, with_calls: bool
) -> Iterator[Example]:
    """Each sample's last trained answer, or for a pair the chosen one. Plain text has none."""
    index = source.index
    for number in samples:
        sample = index.samples[number]
        pieces = index.pieces[sample["first_piece"] :][: sample["piece_count"]]
        branches = index.branches[pieces[0]["first_branch"] :][: pieces["branch_count"].sum()]
        turns = [
            (index.tokens[branch["first_token"] :][: span["end"]], span["start"], branch)
            for branch in branches[branches["side"] == 0]
            for span in index.spans[branch["first_span"] :][: branch["span_count"]]
            if span["start"] > 1
        ]
        for turn in turns if with_calls else turns[-1:]:
            (tokens, start, branch), is_last = turn, turn is turns[-1]
            reference = maker.replies.of_tokens(tokens[:start].tolist(), tokens[start:].tolist())
            if is_last or reference.tool_calls:
                shown = [
                    s for s in index.sightings(number, branch, maker.gallery) if s.start < start
                ]
                place, length = index.place(number), int(len(tokens) - start + 1)
                yield Example(source.name, place, tokens[:start], reference, length, is_last, shown)


def drawn(samples: Samples, count: int) -> Samples:
    """At most this many, the same in every run. A file may be sorted, so they are not its first."""
    total = sum(len(numbers) for _, numbers in samples)
    if total <= count:
        return samples
    places, first, kept = np.sort(random.Random(total).sample(range(total), count)), 0, []
    for source, numbers in samples:
        own = places[(first <= places) & (places < first + len(numbers))] - first
        kept.append((source, np.asarray(numbers)[own].tolist()))
        first += len(numbers)
    return kept


def samples_in(dataset: Dataset) -> Samples:
    sources = zip(dataset.sources, dataset.members(), dataset.first_ids)
    return [(source, ids - first) for source, ids, first in sources]


def question_in(prompt: NDArray[Any], maker: SampleMaker) -> str:
    """The last message of a prompt, near enough to show."""
    prompt = prompt[prompt < OPENS]
    text = maker.tokenizer.decode(prompt[-_SHOWN_TOKENS:].tolist())
    text = text.removesuffix(maker.dialect.probes.opening if maker.template else "")
    for control in set(maker.encoder.controls_in(text)):
        text = text.replace(control, "\0")
    first, *others = (
        re.sub(r"(?i)^\s*(user|assistant|model)\s*(:|\n|$)", "", p) for p in text.split("\0")
    )
    cut = "... " * (len(prompt) > _SHOWN_TOKENS) + first.strip()
    return next((part.strip() for part in reversed(others) if part.strip()), cut)
