"""Held-out rows as prompts and references, and warnings about their class labels."""

import random
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from erniekit.data.images.placeholders import OPENS, ImageSpan
from erniekit.data.index.dataset import Dataset, IndexedSource
from erniekit.data.processor import Processor
from erniekit.data.tokenization.replies import Reply
from erniekit.evaluation.metrics import LONGEST_CLASS
from erniekit.evaluation.scoring import classes_of
from erniekit.utils.text import counted, excerpt, printable, some_of

_SHOWN_TOKENS = 400

#: Each source, with the numbers of some of its samples.
Samples = list[tuple[IndexedSource, Any]]


class Example(NamedTuple):
    """Held-out rows as prompts and references. They come from the index, so they are training's."""

    source: str
    place: str
    prompt: NDArray[Any]
    reference: Reply
    #: The reference's tokens, with its reasoning and its stop token.
    answer_length: int
    #: False for a call that comes before the row's last answer.
    is_last: bool
    images: Sequence[ImageSpan] = ()


def examples_of(
    source: IndexedSource, samples: Iterable[int], processor: Processor, *, with_calls: bool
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
            reference = processor.reply_parser.of_tokens(
                tokens[:start].tolist(), tokens[start:].tolist()
            )
            if is_last or reference.tool_calls:
                shown = [
                    s
                    for s in index.image_spans(number, branch, processor.image_inputs)
                    if s.start < start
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


def question_in(prompt: NDArray[Any], processor: Processor) -> str:
    """The last message of a prompt, near enough to show."""
    prompt = prompt[prompt < OPENS]
    text = processor.tokenizer.decode(prompt[-_SHOWN_TOKENS:].tolist())
    text = text.removesuffix(processor.renderer.traits.opening if processor.template else "")
    for control in set(processor.encoder.controls_in(text)):
        text = text.replace(control, "\0")
    first, *others = (
        re.sub(r"(?i)^\s*(user|assistant|model)\s*(:|\n|$)", "", p) for p in text.split("\0")
    )
    cut = "... " * (len(prompt) > _SHOWN_TOKENS) + first.strip()
    return next((part.strip() for part in reversed(others) if part.strip()), cut)


# WAS-MODULE-DOC Warnings on class labels that are spelled inconsistently, or that are never
# trained.


_MOST_ROWS = 5000


def class_warnings(training: Dataset, held_out: Dataset | None = None) -> list[str]:
    """Empty unless the training answers are class labels."""
    trained = _short_answers(training)
    if not classes_of([example.reference for example in trained]):
        return []
    others = _short_answers(held_out) if held_out else []
    warnings = list(_spelled_in_two_ways(trained + others))
    known = set(map(_normalized, map(_label, trained)))
    unknown = [example for example in others if _normalized(_label(example)) not in known]
    if unknown and len(trained) < _MOST_ROWS:
        labels = some_of(map(excerpt, dict.fromkeys(map(_label, unknown))), 4)
        warnings.append(
            f"Warning: no training row has the class of {counted(len(unknown), 'held-out row')}, "
            f"such as {unknown[0].place}, so the model cannot learn it: {labels}."
        )
    return list(map(printable, warnings))


def _short_answers(dataset: Dataset) -> list[Example]:
    """Empty as soon as one answer is too long for a label, so that other data costs little."""
    examples = []
    for source, numbers in drawn(samples_in(dataset), _MOST_ROWS):
        for example in examples_of(source, numbers, dataset.processor, with_calls=False):
            if len(_label(example)) > LONGEST_CLASS:
                return []
            examples.append(example)
    return examples


def _spelled_in_two_ways(examples: list[Example]) -> Iterator[str]:
    usual: dict[str, str] = {}
    for label, _ in Counter(map(_label, examples)).most_common():
        usual.setdefault(_normalized(label), label)
    odd = [
        example for example in examples if usual[_normalized(_label(example))] != _label(example)
    ]
    if odd:
        labels = dict.fromkeys(map(_label, odd))
        pairs = (f"{excerpt(label)} for {excerpt(usual[_normalized(label)])}" for label in labels)
        yield (
            f"Warning: a class is spelled another way in {counted(len(odd), 'row')}, such as "
            f"{odd[0].place}: {some_of(pairs, 4)}. Each spelling is trained and scored as a class "
            "of its own, so spell them alike."
        )


def _label(example: Example) -> str:
    return example.reference.text.strip()


def _normalized(label: str) -> str:
    """Ignores case, spacing and a final period. Other punctuation counts, as in A+ and A-."""
    return re.sub(r"[\s_]+", " ", unicodedata.normalize("NFKC", label).casefold()).rstrip(".。")
