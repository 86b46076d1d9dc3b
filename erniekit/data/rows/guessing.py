"""Which of a user's own columns are likely the prompt and the answer, by their names."""

import re
import shlex
from collections.abc import Mapping, Sequence
from typing import NamedTuple

#: Words of a column's name, the most telling first.
_PROMPT_WORDS = (
    *("prompt", "question", "query", "instruction", "input", "text", "sentence", "message"),
    *("utterance", "review", "comment", "tweet", "body", "content", "description", "article"),
    *("document", "request", "problem", "email", "headline"),
    *("问题", "输入", "文本", "内容", "评论"),
)
_ANSWER_WORDS = (
    *("completion", "answer", "response", "reply", "output", "target", "solution", "summary"),
    *("translation", "label", "labels", "category", "class", "intent", "sentiment", "emotion"),
    *("topic", "tag", "答案", "回答", "回复", "输出", "标签", "类别", "分类"),
)
#: Such a column says something about a row, and is neither asked nor answered.
_METADATA_WORDS = {
    *("id", "idx", "index", "uuid", "no", "nr", "row", "unnamed", "url", "date", "time", "at"),
    *("timestamp", "created", "updated", "split", "meta", "metadata"),
    *("编号", "序号", "日期", "时间"),
}


class Guess(NamedTuple):
    prompt: str
    completion: str
    #: False if the names leave room for another column.
    is_sure: bool
    #: Whether the names do not say which is which, so that the order has decided.
    is_by_order: bool

    @property
    def columns(self) -> dict[str, str]:
        return {"prompt": self.prompt, "completion": self.completion}


def likely_columns(names: Sequence[str]) -> Guess | None:
    """Where names say nothing, the prompt is the first column and the answer the last."""
    candidates = content_columns(names)
    if len(candidates) < 2:
        return None
    answers = _named(candidates, _ANSWER_WORDS)
    # `answer_text` is an answer, but of `topic_question` and `answer` the first is asked.
    prompts = [name for name in _named(candidates, _PROMPT_WORDS) if name not in answers[:1]]
    answers = [name for name in answers if name not in prompts[:1]]
    prompt = next(name for name in (*prompts, *candidates) if name not in answers[:1])
    completion = next(name for name in (*answers, *reversed(candidates)) if name != prompt)
    is_sure = len(candidates) == 2 or len(prompts) == len(answers) == 1
    # The last word says what a column is: `message_type` is no message.
    is_named = bool(answers) or _words(prompt)[-1] in _PROMPT_WORDS
    return Guess(prompt, completion, is_sure, is_by_order=not is_named)


def content_columns(names: Sequence[str]) -> list[str]:
    return [name for name in names if _words(name)[-1:] and not _is_metadata(name)]


def as_override(columns: Mapping[str, str]) -> str:
    """As it is typed on a command line."""
    pairs = ",".join(f"{ours}:{theirs}" for ours, theirs in columns.items())
    return shlex.quote(f"columns={pairs}")


def _named(names: Sequence[str], words: Sequence[str]) -> list[str]:
    ranks = {name: [words.index(w) for w in _words(name) if w in words] for name in names}
    return sorted((name for name in names if ranks[name]), key=lambda name: min(ranks[name]))


def _is_metadata(name: str) -> bool:
    return _words(name)[-1] in _METADATA_WORDS


def _words(name: str) -> list[str]:
    """`CustomerMessage`, `customer_message` and `Customer message 2` have the same."""
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
