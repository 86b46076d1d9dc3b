"""The indexed sources of one split, with the policies on bad rows and the warnings about them."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from erniekit.data.formats.columns import close_column
from erniekit.data.index import eval_split
from erniekit.data.index.builder import PromptDefaults, common_prompt_defaults
from erniekit.data.index.cache import open_index
from erniekit.data.index.eval_split import images_of
from erniekit.data.index.format import Index, Reject
from erniekit.data.index.row_errors import RowErrorGroups
from erniekit.data.samples.preprocessor import Preprocessor
from erniekit.data.sources.discovery import RecordSource, Source, find
from erniekit.errors import ConfigError, DataError
from erniekit.utils.text import counted, printable, some_of

# WAS-MODULE-DOC The indexed sources of one split, with the policies on faulty and long rows
# applied.


_LISTED_FAULTS = 20


@dataclass(frozen=True, eq=False)
class IndexedSource:
    name: str
    weight: float | None
    index: Index
    #: The samples of the index that belong to this split, or None for all.
    selection: NDArray[np.int64] | None = None
    #: On what lies beside its files, and is not read.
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
        return self.index.label_digests[slice(None) if self.selection is None else self.selection]

    @cached_property
    def by_digest(self) -> tuple[NDArray[np.uint64], NDArray[np.int64]]:
        """This split's different digests in order, and a sample of the index for each."""
        digests, places = np.unique(self.samples["digest"], return_index=True)
        return digests, places if self.selection is None else self.selection[places]


class Dataset:
    """Numbers the samples of all its indices in a row: a sample's id is its place in that row."""

    def __init__(self, sources: Sequence[IndexedSource], preprocessor: Preprocessor) -> None:
        self.sources = list(sources)
        self.preprocessor = preprocessor
        self.processor = preprocessor.processor
        self.first_ids = np.cumsum([0, *(len(source.index.samples) for source in sources)])

    @classmethod
    def open(cls, sources: Sequence[Source], preprocessor: Preprocessor, split: str) -> "Dataset":
        """With `eval_split` set, the `eval` split is the held-out part and `train` the rest."""
        if split not in ("train", "eval"):
            raise ConfigError(f"split: {split!r} is not one of train, eval.")
        used = [source for source in sources if source.weight != 0]
        if not used:
            raise ConfigError(f"There is no data: set {split}_dataset_path, with a weight above 0.")
        if len({source.weight is None for source in used}) > 1:
            raise ConfigError("Some sources have a weight and some don't. Give all or none one.")
        share, indexed = preprocessor.settings.eval_split, []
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
            indexed = _divided(indexed, eval_split.split_sources(indices, share), split)
        return cls(indexed, preprocessor)

    def as_divided_in(self, plan_version: int, split: str) -> "Dataset":
        """As version 1 or 2 of the plan has it. The first sought copies only within a source."""
        if not (share := self.preprocessor.settings.eval_split):
            return self
        divisions = eval_split.split_by_image_sets([s.index for s in self.sources], share)
        for division in divisions if plan_version == 1 else ():
            division.left_out[:] = False
        return Dataset(_divided(self.sources, divisions, split), self.preprocessor)

    def members(self) -> list[NDArray[np.int64]]:
        """The ids of each source's samples in this split."""
        return [
            first + (np.arange(len(source)) if source.selection is None else source.selection)
            for source, first in zip(self.sources, self.first_ids)
        ]

    def source_of(self, sample_ids: Any) -> Any:
        return np.searchsorted(self.first_ids, sample_ids, side="right") - 1

    def place(self, sample_id: int) -> str:
        source = self.source_of(sample_id)
        return self.sources[source].index.place(sample_id - self.first_ids[source])

    @property
    def has_images(self) -> bool:
        return any(len(source.index.images) for source in self.sources)

    def rejects(self) -> Iterator[Reject]:
        return itertools.chain.from_iterable(source.index.rejects() for source in self.sources)

    def grouped(self, reasons: Collection[str]) -> RowErrorGroups:
        return grouped(reject for reject in self.rejects() if reject.reason in reasons)

    def count(self, reason: str) -> int:
        return sum(source.index.manifest["rejects"].get(reason, 0) for source in self.sources)

    @cached_property
    def stopping_reasons(self) -> tuple[str, ...]:
        settings = self.preprocessor.settings
        faulty = ("faulty",) if settings.on_error == "raise" else ()
        return faulty + (("too_long",) if settings.too_long == "error" else ())

    def enforce_policies(self) -> None:
        """Raise if a row must stop the run, or if no row is left."""
        if total := sum(map(self.count, self.stopping_reasons)):
            lines = self.grouped(self.stopping_reasons).lines(_LISTED_FAULTS)
            if not (has_good_rows := any(map(len, self.sources))):  # It may be the wrong sheet.
                remarks = self.sources[0].index.manifest.get("remarks", ())
                lines += [remark["message"] for remark in remarks[:1]]
            lines = list(map(printable, lines))
            can_skip = has_good_rows and "faulty" in self.stopping_reasons and self.count("faulty")
            remedy = "\nMend them, or set on_error: skip to go on without them." if can_skip else ""
            raise DataError(
                f"{counted(total, 'row')} cannot be used:\n  " + "\n  ".join(lines) + remedy
            )
        if not any(map(len, self.sources)):
            raise DataError(self.why_empty())

    def why_empty(self) -> str:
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
        """One line for each source of which not everything is trained."""
        limit = f"max_seq_len ({self.preprocessor.settings.max_seq_len})"
        wording = {
            "faulty": "skipped as faulty",
            "too_long": f"dropped as longer than {limit}",
            "trimmed": f"trimmed to {limit}",
            "untrained": "dropped with nothing to train",
            "header": "passed over for repeating the header",
        }
        for source in self.sources:
            counts = source.index.manifest["rejects"]
            parts = [f"{counted(counts[r], 'row')} {wording[r]}" for r in wording if r in counts]
            if not len(source):
                parts.append("it is empty, and left out")
            if parts:
                yield source, f"{source.name}: {'; '.join(parts)}."

    def usual(self) -> PromptDefaults:
        """Without what no row has."""
        common = common_prompt_defaults(
            source.index.manifest.get("usual", {}) for source in self.sources
        )
        return {key: value for key, value in common.items() if value or value is None}

    def identity(self) -> list[dict[str, Any]]:
        """What each source contributes, whatever its path."""
        return [
            {
                "name": s.name,
                "content": s.index.manifest["content_digest"],
                "files": s.index.manifest["files_digest"],
                "rows": len(s),
            }
            for s in self.sources
        ]


def grouped(rejects: Iterable[Reject]) -> RowErrorGroups:
    groups = RowErrorGroups()
    for reject in rejects:
        groups.add(reject.message, [(reject.file, reject.line)])
    return groups


def _check_columns(sources: list[IndexedSource], preprocessor: Preprocessor) -> None:
    """A column that no row has is mistyped, if there is an unused one that it may have meant."""
    manifests = [source.index.manifest for source in sources]
    found = {name for manifest in manifests for name in manifest.get("columns", ())}
    unused = list(dict.fromkeys(name for one in manifests for name in one["unused_fields"]))
    for name in preprocessor.columns.needed():
        if name not in found and unused and any(manifest["samples"] for manifest in manifests):
            hint = close_column(name, unused) or f" These are unused: {some_of(unused)}."
            names = some_of(source.name for source in sources)
            raise DataError(f"columns: There is no column {name!r} in {names}.{hint}")


def _divided(
    sources: list[IndexedSource], divisions: list[eval_split.Split], split: str
) -> list[IndexedSource]:
    divided = []
    for source, (held, left_out) in zip(sources, divisions):
        selection = np.flatnonzero(held if split == "eval" else ~held & ~left_out)
        copies = np.flatnonzero(left_out) if split == "train" and left_out.any() else None
        divided.append(replace(source, selection=selection, copies=copies))
    return divided


def data_warnings(datasets: Collection[Dataset]) -> list[str]:
    """What is in the data and is not used, or is read in a way worth knowing. Each is said once."""
    every = [source for dataset in datasets for source in dataset.sources]
    sources = {source.name: source for source in every}.values()  # Two splits may share one.
    lines = [line for source in sources for line in source.remarks]
    lines += _unused_fields(sources)
    lines += [
        f"{source.name}: {counted(len(source.copies), 'row')} not trained, since a copy or one of "
        "the images is held out for evaluation."
        for source in every
        if source.copies is not None
    ]
    lines += _trained_images(list(datasets))
    found = {name for source in sources for name in source.index.manifest.get("columns", ())}
    lines += dict.fromkeys(
        f"columns: No row has a column {name!r}, so that mapping has no effect. A system prompt "
        "for all rows is the setting system."
        for dataset in datasets
        for name in dataset.preprocessor.columns.needed()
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
        for remark in source.index.manifest.get("remarks", ()):
            places = [(source.index.files[int(number)], line) for number, line in remark["places"]]
            groups.add(remark["message"], places, remark["count"])
    return list(map(printable, lines + groups.lines()))


def _trained_images(datasets: list[Dataset]) -> Iterator[str]:
    """For the training data, and evaluation data from files of its own."""
    if len(datasets) != 2 or datasets[0].preprocessor.settings.eval_split:
        return
    trained = np.concatenate([images_of(source.index)[1] for source in datasets[0].sources])
    for source in datasets[1].sources:
        owners, images = images_of(source.index)
        if len(rows := np.unique(owners[np.isin(images, trained)])):
            yield (
                f"{source.name}: {counted(len(rows), 'row')} with an image that is also trained, "
                f"the first at {source.index.place(rows[0])}. Its scores say less about new images."
            )


def _unused_fields(sources: Iterable[IndexedSource]) -> Iterator[str]:
    owners: dict[str, list[str]] = {}
    for source in sources:
        for field in source.index.manifest["unused_fields"]:
            owners.setdefault(field, []).append(source.name)
    by_subject: dict[str, list[str]] = {}
    for field, names in owners.items():
        by_subject.setdefault(some_of(names, 3) + (" have" if names[1:] else " has"), []).append(
            field
        )
    for subject, fields in by_subject.items():
        yield f"{subject} fields that are not used: {some_of(fields, 40)}."
