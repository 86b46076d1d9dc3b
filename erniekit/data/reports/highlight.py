"""A sample as text, in runs that are trained and runs that are not."""

from collections.abc import Iterator
from typing import NamedTuple

from erniekit.data.batches.forest import branch_arrays
from erniekit.data.index.dataset import Dataset


class Shown(NamedTuple):
    title: str
    #: Text, and whether it is trained.
    runs: list[tuple[str, bool]]


def shown_branches(dataset: Dataset, sample_id: int) -> Iterator[Shown]:
    source = dataset.source_of(sample_id)
    index = dataset.sources[source].index
    sample = index.samples[sample_id - dataset.first_ids[source]]
    pieces = index.pieces[sample["first_piece"] :][: sample["piece_count"]]
    branches = index.branches[pieces[0]["first_branch"] :][: pieces["branch_count"].sum()]
    decode = dataset.recipe.maker.tokenizer.decode
    for number, branch in enumerate(branches, 1):
        tokens = branch_arrays(index, branch)[0].tolist()
        runs, cursor, trained = [], 0, 0
        for start, end, stop in index.spans[branch["first_span"] :][
            : branch["span_count"]
        ].tolist():
            runs += [
                (decode(tokens[cursor:start]), False),
                (decode([*tokens[start:end], stop]), True),
            ]
            # Where the trained stop token is not the input's next, both are shown.
            cursor = end + (tokens[end : end + 1] == [stop])
            trained += end - start + 1
        runs.append((decode(tokens[cursor:]), False))
        title = dataset.place(sample_id)
        if branches["side"].any():
            title += ", rejected" if branch["side"] else ", chosen"
        elif len(branches) > 1:
            title += f", part {number} of {len(branches)}"
        title += f" ({len(tokens):,} tokens, {trained:,} trained)"
        yield Shown(title, [run for run in runs if run[0]])
