"""A sample as text, in runs that are trained and runs that are not."""

import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from erniekit.data.batches.forest import IGNORE, branch_arrays
from erniekit.data.index.dataset import Dataset
from erniekit.data.pictures.picture import Picture
from erniekit.data.pictures.processor import View
from erniekit.data.samples.sampling import SampleMaker


class Run(NamedTuple):
    text: str
    is_trained: bool = False
    #: Where the text stands for one.
    picture: Picture | None = None


class Shown(NamedTuple):
    title: str
    runs: list[Run]


class Decoder:
    """Ids as text, in which a control token that is only spelled looks unlike the real one."""

    def __init__(self, maker: SampleMaker) -> None:
        self._tokenizer = maker.tokenizer
        self._controls = {token.id: text for text, token in maker.encoder.controls.items()}
        longest_first = sorted(self._controls.values(), key=len, reverse=True)
        self._spelled = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def __call__(self, ids: list[int]) -> str:
        return "".join(
            text if is_control else self._spelled.sub(r"«\g<0> as text»", text)
            for text, is_control in self._tokenizer.pieces(ids, self._controls)
        )


def pack_texts(batch: Mapping[str, NDArray[Any]], decode: Decoder, pad_id: int) -> Iterator[str]:
    """Each sequence of a batch's packs, from where it leaves the one before."""
    for number, arrays in enumerate(
        zip(batch["input_ids"], batch["position_ids"], batch["labels"])
    ):
        ids, depths, labels = arrays
        bounds = [0, *(np.flatnonzero(np.diff(depths) != 1) + 1).tolist(), len(ids)]
        for start, end in itertools.pairwise(bounds):
            if (labels[start:end] == IGNORE).all() and (ids[start:end] == pad_id).all():
                continue
            shared = f", after {depths[start]:,} tokens of the one above" * bool(depths[start])
            yield f"--- pack {number}, position {start:,}{shared}"
            # A label stands one place before its token.
            tokens = [(int(ids[start]), False)]
            nexts = [*ids[start + 1 : end].tolist(), IGNORE]
            for label, following in zip(labels[start:end].tolist(), nexts):
                tokens += [(label, True)] * (label != IGNORE)
                tokens += [(following, False)] * (following not in (label, IGNORE))
            runs = itertools.groupby(tokens, lambda token: token[1])
            texts = ((decode([token for token, _ in run]), trained) for trained, run in runs)
            yield "".join(f"⟦{text}⟧" if trained else text for text, trained in texts)


def shown_branches(dataset: Dataset, sample_id: int) -> Iterator[Shown]:
    source = dataset.source_of(sample_id)
    index = dataset.sources[source].index
    sample = index.samples[own_id := sample_id - dataset.first_ids[source]]
    pieces = index.pieces[sample["first_piece"] :][: sample["piece_count"]]
    branches = index.branches[pieces[0]["first_branch"] :][: pieces["branch_count"].sum()]
    decode = Decoder(dataset.recipe.maker)
    for number, branch in enumerate(branches, 1):
        tokens = branch_arrays(index, branch)[0].tolist()
        sightings = index.sightings(own_id, branch, dataset.recipe.maker.gallery)
        runs: list[Run] = []
        cursor = trained = 0
        for start, end, stop in index.spans[branch["first_span"] :][
            : branch["span_count"]
        ].tolist():
            for place, view in (one for one in sightings if cursor <= one.start < start):
                runs += [Run(decode(tokens[cursor:place])), _picture_run(view)]
                cursor = place + len(view.layout.ids)
            runs += [
                Run(decode(tokens[cursor:start])),
                Run(decode([*tokens[start:end], stop]), True),
            ]
            # Where the trained stop token is not the input's next, both are shown.
            cursor = end + (tokens[end : end + 1] == [stop])
            trained += end - start + 1
        runs.append(Run(decode(tokens[cursor:])))
        title = dataset.place(sample_id)
        if verdicts := dataset.recipe.task.verdicts:
            title += f", {verdicts[branch['side']]}"
        elif len(branches) > 1:
            title += f", part {number} of {len(branches)}"
        title += f" ({len(tokens):,} tokens, {trained:,} trained)"
        yield Shown(title, [run for run in runs if run[0]])


def _picture_run(view: View) -> Run:
    _, width, height, path, _ = view.picture
    text = f"«picture {path!s}, {width} x {height}, as {len(view.layout.ids):,} tokens»"
    return Run(text, picture=view.picture)
