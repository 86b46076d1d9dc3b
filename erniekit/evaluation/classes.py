"""Warnings on class labels that are spelled inconsistently, or that are never trained."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator

from erniekit.data.index.dataset import Dataset
from erniekit.evaluation.examples import Example, drawn, examples_of, samples_in
from erniekit.messages import counted, excerpt, printable, some_of
from erniekit.metrics.choice import classes_of
from erniekit.metrics.exact_match import LONGEST_CLASS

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
        for example in examples_of(source, numbers, dataset.recipe.maker, with_calls=False):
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
