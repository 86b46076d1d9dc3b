"""Held-out rows as prompts and references. They come from the index, so they are training's."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from erniekit.data.index.dataset import IndexedSource
from erniekit.data.pictures.stamps import OPENS, Sighting
from erniekit.data.samples.sampling import SampleMaker
from erniekit.data.text.replies import Reply

_SHOWN_TOKENS = 400


class Example(NamedTuple):
    source: str
    place: str
    prompt: NDArray[Any]
    reference: Reply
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
                yield Example(
                    source.name, index.place(number), tokens[:start], reference, is_last, shown
                )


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
