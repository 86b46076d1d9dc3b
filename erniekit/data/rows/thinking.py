"""An answer's reasoning, where it was typed in front of it."""

import re
from typing import NamedTuple

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"
_OPENINGS = re.compile(r"(?:\s*<think>)+")
_CLOSINGS_BACKWARDS = re.compile(rf"(?:\s*{THINK_CLOSE[::-1]})+")
_MORE_CLOSINGS = re.compile(r"(?:\s*</think>)*\n*")
# It ends a line, a sentence or a word, where one that is only mentioned stands like a word itself.
_LONE_CLOSING = re.compile(r"""(?:^|[\w)$\]}]|[\n.!?:。！？…][ \t]{0,8})(</think>)(?![`'"*).,])""")


class Thought(NamedTuple):
    reasoning: str
    #: The block as it was typed, if that was one block with one tag at each end.
    typed: str
    answer: str


def split_thought(text: str, *, needs_opening: bool = False) -> Thought | None:
    """None if the text begins with no reasoning."""
    if "think>" not in text:
        return None
    thoughts, position = [], 0
    # A model whose prompt opens the tag writes only the closing one.
    closing = None if needs_opening else _LONE_CLOSING.search(text)
    before = text[: closing.start(1)] if closing else ""
    if closing and THINK_OPEN not in before and before.count("`") % 2 == 0:  # Or it is in code.
        thoughts, position = [before], _after_closings(text, len(before))
    while opening := _OPENINGS.match(text, position):
        if (end := text.find(THINK_CLOSE, opening.end())) < 0:
            break
        thoughts.append(text[opening.end() : end])
        position = _after_closings(text, end)
    if not position:
        return None
    block = text[:position]
    is_tidy = block.count(THINK_OPEN) == block.count(THINK_CLOSE) == len(thoughts) == 1
    reasoning = "\n\n".join(thought.strip("\n") for thought in thoughts if thought.strip())
    is_tidy |= len(thoughts) == block.count(THINK_CLOSE) == 1 and THINK_OPEN in reasoning
    return Thought(reasoning, block if is_tidy else "", text[position:])


def is_unclosed(answer: str) -> bool:
    """For what `split_thought` has left."""
    return bool(_OPENINGS.match(answer)) and THINK_CLOSE not in answer


def without_tags(reasoning: str) -> str:
    """A field of its own needs none around it."""
    reasoning = reasoning[opening.end() :] if (opening := _OPENINGS.match(reasoning)) else reasoning
    # Matched backwards, since a search for the text's end would start again at every tag.
    closings = _CLOSINGS_BACKWARDS.match(reasoning[::-1]) if THINK_CLOSE in reasoning else None
    return reasoning[: -closings.end()] if closings else reasoning


def _after_closings(text: str, start: int) -> int:
    return _MORE_CLOSINGS.match(text, start).end()  # type: ignore[union-attr]
