"""One evaluation prompt and the model's answer to it, shown before and after training."""

import re
import textwrap

from erniekit import distributed
from erniekit.data.batches.forest import branch_arrays
from erniekit.data.index.dataset import Dataset
from erniekit.inference.generation import generate
from erniekit.models.model import Model

_ANSWER_TOKENS = 64


class Showcase:
    def __init__(self, dataset: Dataset) -> None:
        self._maker = dataset.recipe.maker
        source = next(source for source in dataset.sources if len(source))
        index = source.index
        branch = index.branches[index.pieces[source.samples[0]["first_piece"]]["first_branch"]]
        tokens, _ = branch_arrays(index, branch)
        self._prompt = tokens[: index.spans[branch["first_span"]]["start"]].tolist()

    def question(self) -> str:
        """The last message of the prompt, near enough for one line."""
        text = self._maker.tokenizer.decode(self._prompt)
        for control in set(self._maker.encoder.controls_in(text)):
            text = text.replace(control, "\0")
        parts = [re.sub(r"^\s*(user|assistant|model)\n", "", part) for part in text.split("\0")]
        return _one_line(next((part for part in reversed(parts) if part.strip()), ""))

    def answer(self, model: Model) -> str:
        """Every rank calls this, since they may divide the weights."""
        stop_ids = {*self._maker.tokenizer.stop_ids, self._maker.dialect.stop_id}
        tokens = generate(
            model, self._prompt, stop_ids, max_new_tokens=_ANSWER_TOKENS, agreed=distributed.largest
        )
        return _one_line(self._maker.tokenizer.decode(list(tokens)))


def _one_line(text: str) -> str:
    return textwrap.fill(" ".join(text.split()), 180, max_lines=1, placeholder=" ...")
