"""The stored form of a reader's state, and whether it still fits the data and settings."""

import re
from collections.abc import Mapping
from typing import Any

from erniekit.data.batching.plan import VERSION, Plan
from erniekit.data.index.dataset import IndexedSource
from erniekit.data.samples.preprocessor import Preprocessor
from erniekit.data.sources.discovery import RecordSource
from erniekit.data.sources.records import Record
from erniekit.distributed import ParallelDims
from erniekit.errors import ConfigError, DataError
from erniekit.utils.files import json_digest
from erniekit.utils.text import some_of

# WAS-MODULE-DOC Whether rows that an earlier release trained on have changed, or are only read
# differently now.
#
# A reader state has its files' digest from version 3 on. For an older one, all that can be known is
# whether the source has anything that recipe version 4 began to read differently.


#: Fields that were passed over, and tool calls and replies.
_NAMES = (
    "loss_weight|masked|step_loss_mask|ipython|has_newline|chosen_messages|rejected_response"
    r"|tool\w*|function\w*|arguments|thoughts"
)
_QUOTE = r"""\\?["']"""
_READ_DIFFERENTLY = re.compile(
    rf"{_QUOTE}({_NAMES}){_QUOTE}\s*:"
    rf"|{_QUOTE}(role|from|type){_QUOTE}\s*:\s*{_QUOTE}({_NAMES}){_QUOTE}",
    re.IGNORECASE,
)


def has_the_same_rows(
    stored: Mapping[str, Any], source: IndexedSource, preprocessor: Preprocessor
) -> bool:
    """`stored` is the source's entry in a state that another recipe version wrote."""
    if "files" in stored:
        return stored["files"] == source.index.manifest["files_digest"]
    if _is_tokenised_differently(preprocessor):
        return True
    affected = source.index.manifest["rejects"].get("faulty", 0)
    affected += sum(_rows_read_differently(origin, preprocessor) for origin in source.origins)
    # Rows that were added or removed show in the count, unless as many are read differently.
    return affected > 0 and abs(stored["rows"] - len(source)) <= affected


def _is_tokenised_differently(preprocessor: Preprocessor) -> bool:
    processor = preprocessor.processor
    if processor.tokenizer.side_tokens or processor.tokenizer.file.suffix != ".json":
        return True
    if processor.image_processor and processor.image_processor.answer_tokens:
        return True
    return bool(
        processor.template
        and (processor.template.trailing_prompt or processor.renderer.traits.wrapper[0])
    )


def _rows_read_differently(origin: RecordSource, preprocessor: Preprocessor) -> int:
    is_workbook = ".xls" in origin.name.lower()
    count, last_line = 0, None
    for record in origin.records(preprocessor.reading):
        if not isinstance(record, Record):
            continue
        cells = record.value.values() if isinstance(record.value, dict) else ()
        has_pasted_images = is_workbook and any(isinstance(cell, list) for cell in cells)
        # A label file's line with several images used to be one row.
        shares_a_line = bool(record.value) and record.line == last_line
        last_line = record.line
        text = record.json_text or repr(record.value)
        if text.lstrip().startswith("["):  # Each turn of such a conversation used to be a row.
            count += max(1, text.count("{"))
        elif has_pasted_images or shares_a_line or _READ_DIFFERENTLY.search(text):
            count += 1
    return count


# WAS-MODULE-DOC The stored form of a reader's state: what its position is a position in, and what
# changed.


#: Ingredients that no user sets.
_OF_THE_RELEASE = ("recipe version", "row formats")


def state_identity(plan: Plan) -> dict[str, Any]:
    sources = plan.dataset.identity()
    ingredients = plan.dataset.preprocessor.ingredients()
    return {
        "format_version": plan.version,
        "fingerprint": json_digest([[s["content"] for s in sources], plan.identity()]),
        # The rest only serves to say what changed.
        "sources": sources,
        "order": plan.identity(),
        "ingredients": {name: json_digest(value)[:8] for name, value in ingredients.items()},
    }


def state_version(stored: Mapping[str, Any]) -> int:
    if (version := stored.get("format_version")) not in range(1, VERSION + 1):
        raise ConfigError(
            f"The reader state has format version {version}, and this release reads up to "
            f"version {VERSION}. Use the release that wrote it, or a later."
        )
    return stored["format_version"]


def resume_obstacles(stored: Mapping[str, Any], plan: Plan) -> list[str]:
    """What the user has changed since the state was written. `plan` is in the state's version."""
    current = state_identity(plan)
    if stored["fingerprint"] == current["fingerprint"]:
        return []
    is_of_this_release = all(
        stored["ingredients"].get(name) == current["ingredients"][name] for name in _OF_THE_RELEASE
    )
    # A field that used to be passed over may have to be left out with `columns` now.
    settings = set(_changed_settings(stored, current)) - {"the mix", "columns"}
    if plan.dataset.preprocessor.custom_parser and stored["format_version"] < 3:
        settings.discard("reader")  # Those releases made its fingerprint in another way.
    if is_of_this_release or settings or len(stored["sources"]) != len(current["sources"]):
        return state_changes(stored, current)
    reread = [
        has_the_same_rows(then, source, plan.dataset.preprocessor)
        for then, now, source in zip(stored["sources"], current["sources"], plan.dataset.sources)
        if then["content"] != now["content"]
    ]
    return [] if reread and all(reread) else state_changes(stored, current)


def check_resumable(changed: list[str]) -> None:
    if changed:
        raise DataError(
            f"Cannot resume, because this changed: {', '.join(changed)}. "
            "Resuming would repeat some rows and skip others. Put it back as it was, or start "
            "anew with another output_dir or with overwrite_output_dir=true."
        )


def check_ranks_agree(state: dict[str, Any], dims: ParallelDims) -> None:
    """Ranks with different plans would train some rows twice and others never."""
    states = dims.all_gather(state)
    others = [
        n for n, other in enumerate(states) if other["fingerprint"] != states[0]["fingerprint"]
    ]
    if others:
        raise DataError(
            f"Rank 0 and rank {some_of(map(str, others))} differ in "
            f"{', '.join(state_changes(states[0], states[others[0]]))}. "
            "Give every node the same files and settings."
        )


def state_changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """What differs between two states, with causes in place of their effects."""
    settings = _changed_settings(old, new)
    if len(old["sources"]) != len(new["sources"]):
        return ["the list of data files"]
    data = [
        f"the data in {now['name']}"
        + (f" ({then['rows']:,} rows, now {now['rows']:,})" if then["rows"] != now["rows"] else "")
        for then, now in zip(old["sources"], new["sources"])
        if then["content"] != now["content"]
    ]
    causes = [name for name in dict.fromkeys(settings) if name != "the mix"]
    if new["ingredients"].keys() & causes:
        return causes
    return causes + data or settings or ["the data"]


def _changed_settings(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    changed = [
        name
        for part in ("ingredients", "order")
        for name, value in new[part].items()
        if old[part].get(name, value) != value and name not in _OF_THE_RELEASE
    ]
    return changed + sorted(old["order"].keys() ^ new["order"].keys())
