"""The indexed sources of one split, with the policies on bad rows and the warnings about them."""

import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from erniekit.data.formats.columns import suggest_column
from erniekit.data.index import eval_split
from erniekit.data.index.builder import PromptDefaults, common_prompt_defaults
from erniekit.data.index.cache import open_index
from erniekit.data.index.format import Index, Reject, RowErrorGroups
from erniekit.data.samples.preprocessor import Preprocessor
from erniekit.data.sources.base import RecordSource
from erniekit.data.sources.discovery import Source, find
from erniekit.errors import ConfigError, DataError
from erniekit.utils.text import counted, excerpt, printable, some_of

_LISTED_FAULTS = 20
#: With more classes than this, each needs two rows on average.
_FEW_CLASSES = 20


@dataclass(frozen=True, eq=False)
class IndexedSource:
    """One source's index, with its weight and the samples that belong to this split."""

    name: str
    weight: float | None
    index: Index
    #: The samples of the index that belong to this split, or None for all.
    selection: NDArray[np.int64] | None = None
    #: Warnings about what lies beside its files and is not read.
    remarks: Sequence[str] = ()
    #: Samples that it leaves out of training because a copy or one of their images is held out.
    copies: NDArray[np.int64] | None = None
    origins: Sequence[RecordSource] = ()

    def __len__(self) -> int:
        return len(self.index.samples if self.selection is None else self.selection)

    @property
    def samples(self) -> NDArray[Any]:
        return self.index.samples if self.selection is None else self.index.samples[self.selection]

    @property
    def label_digests(self) -> NDArray[np.uint64]:
        digests = self.index.label_digests
        return digests if self.selection is None else digests[self.selection]

    @cached_property
    def by_digest(self) -> tuple[NDArray[np.uint64], NDArray[np.int64]]:
        """This split's distinct digests in sorted order, and a sample of the index for each."""
        digests, places = np.unique(self.samples["digest"], return_index=True)
        return digests, places if self.selection is None else self.selection[places]


class Dataset:
    """The indexed sources of one split. A sample's id counts through all their indices in order."""

    def __init__(self, sources: Sequence[IndexedSource], preprocessor: Preprocessor) -> None:
        self.sources = list(sources)
        self.preprocessor = preprocessor
        self.processor = preprocessor.processor
        self.first_ids = np.cumsum([0, *(len(source.index.samples) for source in sources)])

    @classmethod
    def open(cls, sources: Sequence[Source], preprocessor: Preprocessor, split: str) -> "Dataset":
        """Open or build the index of each source.

        With `eval_split` set, the `eval` split is the held-out part and `train` the rest.
        """
        if split not in ("train", "eval"):
            raise ConfigError(f"split: {split!r} is not one of train, eval.")
        used = [source for source in sources if source.weight != 0]
        if not used:
            raise ConfigError(f"There is no data: set {split}_dataset_path, with a weight above 0.")
        if len({source.weight is None for source in used}) > 1:
            raise ConfigError(
                "Some sources have a weight and some don't. Give one to all or to none."
            )
        share = preprocessor.settings.eval_split
        indexed = []
        for number, source in enumerate(used, 1):
            name = f"<rows {number}>" if len(used) > 1 else "<rows>"
            found = find(source, name, "train" if share else split)
            index = open_index(found, source.format or "auto", preprocessor)
            indexed.append(
                IndexedSource(
                    found.name, source.weight, index, None, found.remarks, origins=found.origins
                )
            )
        _check_columns(indexed, preprocessor)
        if share:
            indices = [source.index for source in indexed]
            share = eval_split.as_share(share, indices)
            indexed = _select_split(indexed, eval_split.split_sources(indices, share), split)
        return cls(indexed, preprocessor)

    def split_as_in(self, plan_version: int, split: str) -> "Dataset":
        """Redo `eval_split` as version 1 or 2 of the plan did, to resume a run that used it.

        Version 1 looked for copies of held-out rows only within a source.
        """
        share = self.preprocessor.settings.eval_split
        if not share:
            return self
        indices = [source.index for source in self.sources]
        splits = eval_split.split_by_image_sets(indices, eval_split.as_share(share, indices))
        if plan_version == 1:
            for source_split in splits:
                source_split.left_out[:] = False
        return Dataset(_select_split(self.sources, splits, split), self.preprocessor)

    def members(self) -> list[NDArray[np.int64]]:
        """Return the ids of each source's samples in this split."""
        return [
            first + (np.arange(len(source)) if source.selection is None else source.selection)
            for source, first in zip(self.sources, self.first_ids)
        ]

    def source_numbers(self, sample_ids: Any) -> Any:
        """Return the number of the source of each sample."""
        return np.searchsorted(self.first_ids, sample_ids, side="right") - 1

    def place(self, sample_id: int) -> str:
        """Return a sample's `file:line`."""
        source = self.source_numbers(sample_id)
        return self.sources[source].index.place(sample_id - self.first_ids[source])

    @property
    def has_images(self) -> bool:
        return any(len(source.index.images) for source in self.sources)

    @property
    def shares_images(self) -> bool:
        """Whether over a tenth of its images are repeats, as with several questions on a page."""
        digests = np.concatenate([source.index.images["digest"] for source in self.sources])
        return len(np.unique(digests)) < 0.9 * len(digests)

    @property
    def has_classes(self) -> bool:
        return any(source.index.classes for source in self.sources)

    def class_counts(self) -> dict[str, int]:
        """Count this split's rows by class. The names are sorted, and numbers by their value."""
        counts: Counter[str] = Counter()
        for source, ids, first in zip(self.sources, self.members(), self.first_ids):
            if source.index.classes:
                rows = np.bincount(source.index.spans["stop"][ids - first]).tolist()
                counts += Counter(dict(zip(source.index.classes, rows)))
        return {name: counts[name] for name in sorted(counts, key=_class_order)}

    def head_labels(self) -> tuple[str, ...]:
        """Name the outputs of the score head that these rows train. Empty for a language model."""
        if not self.has_classes:
            return self.preprocessor.task.sample_builder.labels
        counts = self.class_counts()
        names, rows = some_of(source.name for source in self.sources), sum(counts.values())
        shown = printable(some_of(map(excerpt, counts), 4))
        if len(counts) == 1:
            raise DataError(
                f"Every training row of {names} has the class {shown}, so there is nothing to tell "
                "apart. Add rows of another class."
            )
        if len(counts) > max(_FEW_CLASSES, rows / 2):
            raise DataError(
                f"The {rows:,} training rows of {names} have {len(counts):,} different labels "
                f"({shown}), so those are no classes. Map the column of the classes, as in "
                "columns=label:YOUR_FIELD, or set stage: SFT for free answers."
            )
        return tuple(counts)

    def rejects(self) -> Iterator[Reject]:
        return itertools.chain.from_iterable(source.index.rejects() for source in self.sources)

    def count(self, reason: str) -> int:
        """Count the rows that were rejected for a reason."""
        return sum(source.index.manifest["rejects"].get(reason, 0) for source in self.sources)

    @cached_property
    def stopping_reasons(self) -> tuple[str, ...]:
        """The reasons for rejecting a row that stop the run, by `on_error` and `too_long`."""
        settings = self.preprocessor.settings
        manifests = (source.index.manifest for source in self.sources)
        are_many = any(m["rejects"].get("faulty", 0) > m["records"] / 2 for m in manifests)
        stops = settings.on_error == "raise" or (settings.on_error == "skip_few" and are_many)
        faulty = ("faulty",) if stops else ()
        return faulty + (("too_long",) if settings.too_long == "error" else ())

    def enforce_policies(self) -> None:
        """Raise if a row must stop the run, or if no row is left."""
        if total := sum(map(self.count, self.stopping_reasons)):
            stopping = (row for row in self.rejects() if row.reason in self.stopping_reasons)
            lines = grouped(stopping).lines(_LISTED_FAULTS)
            has_good_rows = any(map(len, self.sources))
            if not has_good_rows:  # It may be the wrong sheet.
                remarks = self.sources[0].index.manifest["remarks"]
                lines += [remark["message"] for remark in remarks[:1]]
            lines = list(map(printable, lines))
            can_skip = has_good_rows and "faulty" in self.stopping_reasons and self.count("faulty")
            hint = "\nFix them, or set on_error: skip to continue without them." if can_skip else ""
            raise DataError(
                f"{counted(total, 'row')} cannot be used:\n  " + "\n  ".join(lines) + hint
            )
        if not any(map(len, self.sources)):
            raise DataError(self.explain_empty())

    def explain_empty(self) -> str:
        names = some_of(source.name for source in self.sources)
        if any(len(source.index.samples) for source in self.sources):
            return (
                f"{names} has too few different rows for eval_split, or they all share images. Add "
                "rows, or remove the key."
            )
        first = next(self.rejects(), None)
        if first is None:
            return f"{names} is empty: it has no rows."
        dropped = sum(source.index.manifest["records"] for source in self.sources)
        return f"No row of {names} is left: {dropped:,} dropped. The first, {printable(str(first))}"

    def notes(self) -> Iterator[tuple[IndexedSource, str]]:
        """Yield a summary line for each source of which not everything is trained."""
        limit = f"max_seq_len ({self.preprocessor.settings.max_seq_len})"
        wording = {
            "faulty": "skipped as faulty",
            "too_long": f"dropped as longer than {limit}",
            "trimmed": f"trimmed to {limit}",
            "untrained": "dropped with nothing to train",
            "header": "skipped for repeating the header",
        }
        for source in self.sources:
            counts = source.index.manifest["rejects"]
            parts = [f"{counted(counts[r], 'row')} {wording[r]}" for r in wording if r in counts]
            if not len(source.index.samples):
                parts.append("it is empty, and left out")
            elif not len(source):
                parts.append("it is too small for eval_split to divide")
            if parts:
                yield source, f"{source.name}: {'; '.join(parts)}."

    def prompt_defaults(self) -> PromptDefaults:
        """Return what all rows have in their prompts, without the keys that no row has."""
        common = common_prompt_defaults(source.index.manifest["usual"] for source in self.sources)
        # An empty question says that images came without words.
        return {
            k: value for k, value in common.items() if value or value is None or k == "question"
        }

    def identity(self) -> list[dict[str, Any]]:
        """Describe what each source contributes, whatever its path. Reader states store this."""
        return [
            {
                "name": s.name,
                "content": s.index.manifest["content_digest"],
                "files": s.index.manifest["files_digest"],
                "rows": len(s),
            }
            for s in self.sources
        ]


def _class_order(name: str) -> tuple[float, str]:
    """Sort numbers by value, so that the labels 0 to 11 get those numbers as their outputs."""
    return (int(name) if name.removeprefix("-").isdecimal() else math.inf), name


def grouped(rejects: Iterable[Reject]) -> RowErrorGroups:
    """Group rejected rows by the cause in their messages."""
    groups = RowErrorGroups()
    for reject in rejects:
        groups.add(reject.message, [(reject.file, reject.line)])
    return groups


def _check_columns(sources: list[IndexedSource], preprocessor: Preprocessor) -> None:
    """Refuse a mapped column that no row has, if it may be a typo for an unused one."""
    manifests = [source.index.manifest for source in sources]
    found = {name for manifest in manifests for name in manifest["columns"]}
    unused = list(dict.fromkeys(name for entry in manifests for name in entry["unused_fields"]))
    for name in preprocessor.columns.needed(found):
        if name not in found and unused and any(manifest["samples"] for manifest in manifests):
            hint = suggest_column(name, unused) or f" These are unused: {some_of(unused)}."
            names = some_of(source.name for source in sources)
            raise DataError(f"columns: There is no column {name!r} in {names}.{hint}")


def _select_split(
    sources: list[IndexedSource], splits: list[eval_split.Split], split: str
) -> list[IndexedSource]:
    divided = []
    for source, (held, left_out) in zip(sources, splits):
        selection = np.flatnonzero(held if split == "eval" else ~held & ~left_out)
        copies = np.flatnonzero(left_out) if split == "train" and left_out.any() else None
        divided.append(replace(source, selection=selection, copies=copies))
    return divided


def data_warnings(datasets: Collection[Dataset]) -> list[str]:
    """List what is in the data and is not used, or is read in a surprising way, each once."""
    all_sources = [source for dataset in datasets for source in dataset.sources]
    sources = {source.name: source for source in all_sources}.values()  # Two splits may share one.
    lines = [line for source in sources for line in source.remarks]
    lines += _unused_field_warnings(sources)
    lines += [
        f"{source.name}: {counted(len(source.copies), 'row')} not trained, since a copy or one of "
        "the images is held out for evaluation."
        for source in all_sources
        if source.copies is not None
    ]
    lines += _image_overlap_warnings(list(datasets))
    found = {name for source in sources for name in source.index.manifest["columns"]}
    lines += dict.fromkeys(
        f"columns: No row has a column {name!r}, so that mapping has no effect. A system prompt "
        "for all rows is the setting system."
        for dataset in datasets
        for name in dataset.preprocessor.columns.needed(found)
        if name not in found
    )
    templates = [dataset.processor.template for dataset in datasets]
    lines += dict.fromkeys(
        f"chat_template_kwargs: The chat template does not use {name}."
        for template in filter(None, templates)
        for name in template.variables
        if name not in template.names_read
    )
    groups = RowErrorGroups()
    for source in sources:
        for remark in source.index.manifest["remarks"]:
            places = [(source.index.files[int(number)], line) for number, line in remark["places"]]
            groups.add(remark["message"], places, remark["count"])
    return list(map(printable, lines + groups.lines()))


def _image_overlap_warnings(datasets: list[Dataset]) -> Iterator[str]:
    """Warn of evaluation rows, from files of their own, whose images are also trained."""
    if len(datasets) != 2 or datasets[0].preprocessor.settings.eval_split:
        return
    training, evaluation = datasets
    trained = np.concatenate([eval_split.sample_images(s.index)[1] for s in training.sources])
    for source in evaluation.sources:
        owners, images = eval_split.sample_images(source.index)
        rows = np.unique(owners[np.isin(images, trained)])
        if len(rows):
            yield (
                f"{source.name}: {counted(len(rows), 'row')} with an image that is also trained, "
                f"the first at {source.index.place(rows[0])}. Its scores say less about new images."
            )


def _unused_field_warnings(sources: Iterable[IndexedSource]) -> Iterator[str]:
    owners: dict[str, list[str]] = {}
    for source in sources:
        for field in source.index.manifest["unused_fields"]:
            owners.setdefault(field, []).append(source.name)
    by_subject: dict[str, list[str]] = {}
    for field, names in owners.items():
        subject = some_of(names, 3) + (" have" if len(names) > 1 else " has")
        by_subject.setdefault(subject, []).append(field)
    for subject, fields in by_subject.items():
        yield f"{subject} fields that are not used: {some_of(fields, 40)}."
