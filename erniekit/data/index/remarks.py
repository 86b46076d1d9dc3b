"""What is in the data and is not used, or is read in a way worth knowing. Each is said once."""

from collections.abc import Collection, Iterable, Iterator

import numpy as np

from erniekit.data.index.dataset import Dataset, IndexedSource
from erniekit.data.index.grouping import Groups
from erniekit.data.index.holding_out import images_of
from erniekit.messages import counted, printable, some_of


def remarks_on(datasets: Collection[Dataset]) -> list[str]:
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
        for name in dataset.recipe.columns.needed()
        if name not in found
    )
    templates = [dataset.recipe.maker.template for dataset in datasets]
    lines += dict.fromkeys(
        f"chat_template_kwargs: The chat template does not use {name}."
        for template in filter(None, templates)
        for name in template.variables
        if name not in template.names_read
    )
    groups = Groups()
    for source in sources:
        for remark in source.index.manifest.get("remarks", ()):
            places = [(source.index.files[int(number)], line) for number, line in remark["places"]]
            groups.add(remark["message"], places, remark["count"])
    return list(map(printable, lines + groups.lines()))


def _trained_images(datasets: list[Dataset]) -> Iterator[str]:
    """For the training data, and evaluation data from files of its own."""
    if len(datasets) != 2 or datasets[0].recipe.settings.eval_split:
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
