"""The metrics that suit some references, for a config that names none."""

import re
from collections.abc import Callable, Sequence

from erniekit.data.rows.values import structure_of
from erniekit.data.text.replies import Reply
from erniekit.metrics.exact_match import LONGEST_CLASS

#: A few odd references do not change what kind of task it is.
_MOST = 0.8
_MOST_CLASSES = 1000
#: Only what the metric `number` reads whole: not `3,5`, and not a code such as `00501`.
_NUMBER = r"[-−]?[$€£¥]?(0|[1-9]\d{0,2}(,\d{3})+|[1-9]\d*)(\.\d+)?%?"
#: A number alone, or a worked solution that marks its result as GSM8K or MATH does.
_RESULT = re.compile(
    rf"(\A|####\s*|\\boxed\{{|answer is:?\s*|answer:\s*){_NUMBER}[}}$.\s]*\Z", re.IGNORECASE
)


def metrics_for(references: Sequence[Reply], *, has_images: bool) -> list[str]:
    """The first decides the verdict."""
    texts = [reference.text.strip() for reference in references]

    def mostly(is_so: Callable[[str], object]) -> bool:
        return sum(map(bool, map(is_so, texts))) >= _MOST * len(texts)

    if any(reference.tool_calls for reference in references):
        return ["tool_calls"]
    if mostly(_is_json):
        return ["json_fields", "exact_match"]
    if classes_of(references):
        return ["exact_match"]
    if mostly(_RESULT.search):
        return ["number"]
    if mostly(_is_a_value):
        return ["exact_match", "edit_distance"]
    return ["edit_distance", "rouge_l"] if has_images else ["rouge_l"]


def classes_of(references: Sequence[Reply]) -> set[str]:
    """The different answers, if they are short and each comes twice on average. Else none."""
    classes = {reference.text.strip() for reference in references}
    are_few = len(classes) <= min(_MOST_CLASSES, len(references) / 2)
    return classes if are_few and all(len(text) <= LONGEST_CLASS for text in classes) else set()


def _is_json(text: str) -> bool:
    fenced = re.fullmatch(r"```\w*(.*)```", text, re.DOTALL)
    return isinstance(structure_of(fenced[1] if fenced else text), dict | list)


def _is_a_value(text: str) -> bool:
    """A name, a date or a code, as against a sentence that could be worded otherwise."""
    return (
        len(text.split()) <= 3 and len(text.encode()) <= 30 and not text.endswith((*".!?。！？",))
    )
