"""What `check`, `preview` and `prepare` show: statistics, duplicates and trained tokens."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from erniekit.data.batching.batch import branch_arrays
from erniekit.data.batching.forest import IGNORE
from erniekit.data.batching.plan import Plan, count_entries
from erniekit.data.images.files import ImageFile
from erniekit.data.images.processor import ResizedImage
from erniekit.data.index.dataset import Dataset
from erniekit.data.processor import Processor

# WAS-MODULE-DOC Rows that are valid but suspect: duplicates, and evaluation rows that are also
# trained.


def find_duplicates(dataset: Dataset) -> Iterator[tuple[str, str]]:
    """The place of each repeat, and of the first row with the same tokens."""
    ids, digests = _column(dataset, "digest")
    _, firsts, groups = np.unique(digests, return_index=True, return_inverse=True)
    originals = firsts[groups]
    for repeat in np.flatnonzero(originals != np.arange(len(ids))):
        yield dataset.place(ids[repeat]), dataset.place(ids[originals[repeat]])


def find_overlap(training: Dataset, evaluation: Dataset) -> Iterator[tuple[str, str]]:
    """The place of each evaluation row whose first prompt is trained, and where it is."""
    train_ids, train_digests = _column(training, "prompt_digest")
    eval_ids, eval_digests = _column(evaluation, "prompt_digest")
    known, firsts = np.unique(train_digests, return_index=True)
    for row in np.flatnonzero(np.isin(eval_digests, known)):
        match = firsts[np.searchsorted(known, eval_digests[row])]
        yield evaluation.place(eval_ids[row]), training.place(train_ids[match])


def _column(dataset: Dataset, name: str) -> tuple[NDArray[Any], NDArray[Any]]:
    values = [source.samples[name] for source in dataset.sources]
    return np.concatenate(dataset.members()), np.concatenate(values)


# WAS-MODULE-DOC The plan in figures: what `prepare` prints, and what `check` shows.


def summarise(plan: Plan) -> dict[str, Any]:
    """Figures for the first epoch. Later ones differ only by their draw and shuffle."""
    dataset = plan.dataset
    counts: list[Counter[str]] = [Counter() for _ in dataset.sources]
    for entries, _ in plan.windows(0):
        for number, own in enumerate(counts):
            own += count_entries(entries[entries["source"] == number])
    total = sum(counts, Counter())
    packs = plan.pack_count(0)
    sources = []
    for source, own in zip(dataset.sources, counts):
        manifest = source.index.manifest
        rejects = dict(manifest["rejects"])
        sources.append(
            {
                "path": source.name,
                "rows": manifest["records"],
                "kept": len(source),
                "in_other_split": manifest["samples"] - len(source),
                "trimmed": rejects.pop("trimmed", 0),
                "dropped": rejects,
                "rows_per_epoch": own["samples"],
                "trained_tokens": own["tokens"],
                "token_share": own["tokens"] / total["tokens"],
                "unused_fields": manifest["unused_fields"],
            }
        )
    return {
        "sources": sources,
        "rows_per_epoch": total["samples"],
        "trained_tokens": total["tokens"],
        "input_tokens": total["input_tokens"],
        "computed_tokens": total["positions"],
        "sharing_saving": total["input_tokens"] / total["positions"],
        "packs": packs,
        "pack_fill": total["positions"] / (packs * plan.settings.max_seq_len),
    }


# WAS-MODULE-DOC A sample as text, in runs that are trained and runs that are not.


class TextRun(NamedTuple):
    text: str
    is_trained: bool = False
    #: Where the text stands for one.
    image: ImageFile | None = None


class Shown(NamedTuple):
    title: str
    runs: list[TextRun]


class TokenDecoder:
    """Ids as text, in which a control token that is only spelled looks unlike the real one."""

    def __init__(self, processor: Processor) -> None:
        self._tokenizer = processor.tokenizer
        self._controls = {token.id: text for text, token in processor.encoder.controls.items()}
        longest_first = sorted(self._controls.values(), key=len, reverse=True)
        self._spelled = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def __call__(self, ids: list[int]) -> str:
        return "".join(
            text if is_control else self._spelled.sub(r"«\g<0> as text»", text)
            for text, is_control in self._tokenizer.pieces(ids, self._controls)
        )


def pack_texts(
    batch: Mapping[str, NDArray[Any]], decode: TokenDecoder, pad_id: int
) -> Iterator[str]:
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
    decode = TokenDecoder(dataset.processor)
    for number, branch in enumerate(branches, 1):
        tokens = branch_arrays(index, branch)[0].tolist()
        image_spans = index.image_spans(own_id, branch, dataset.processor.image_inputs)
        runs: list[TextRun] = []
        cursor = trained = 0
        for start, end, stop in index.spans[branch["first_span"] :][
            : branch["span_count"]
        ].tolist():
            for place, view in (one for one in image_spans if cursor <= one.start < start):
                runs += [TextRun(decode(tokens[cursor:place])), _image_run(view)]
                cursor = place + len(view.layout.ids)
            runs += [
                TextRun(decode(tokens[cursor:start])),
                TextRun(decode([*tokens[start:end], stop]), True),
            ]
            # Where the trained stop token is not the input's next, both are shown.
            cursor = end + (tokens[end : end + 1] == [stop])
            trained += end - start + 1
        runs.append(TextRun(decode(tokens[cursor:])))
        title = dataset.place(sample_id)
        if verdicts := dataset.preprocessor.task.verdicts:
            title += f", {verdicts[branch['side']]}"
        elif len(branches) > 1:
            title += f", part {number} of {len(branches)}"
        title += f" ({len(tokens):,} tokens, {trained:,} trained)"
        yield Shown(title, [run for run in runs if run[0]])


def _image_run(view: ResizedImage) -> TextRun:
    _, width, height, path, _ = view.image
    text = f"«image {path!s}, {width} x {height}, as {len(view.layout.ids):,} tokens»"
    return TextRun(text, image=view.image)
