"""Whether rows that an earlier release trained on have changed, or are only read differently now.

A reader state has its files' digest from version 3 on. For an older one, all that can be known is
whether the source has anything that recipe version 4 began to read differently.
"""

import re
from collections.abc import Mapping
from typing import Any

from erniekit.data.files.origins import Origin
from erniekit.data.files.record import Record
from erniekit.data.index.dataset import IndexedSource
from erniekit.data.samples.recipe import Recipe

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


def has_the_same_rows(stored: Mapping[str, Any], source: IndexedSource, recipe: Recipe) -> bool:
    """`stored` is the source's entry in a state that another recipe version wrote."""
    if "files" in stored:
        return stored["files"] == source.index.manifest["files_digest"]
    if _is_tokenised_differently(recipe):
        return True
    affected = source.index.manifest["rejects"].get("faulty", 0)
    affected += sum(_rows_read_differently(origin, recipe) for origin in source.origins)
    # Rows that were added or removed show in the count, unless as many are read differently.
    return affected > 0 and abs(stored["rows"] - len(source)) <= affected


def _is_tokenised_differently(recipe: Recipe) -> bool:
    maker = recipe.maker
    if maker.tokenizer.side_tokens or maker.tokenizer.file.suffix != ".json":
        return True
    if maker.gallery and maker.gallery.processor.answer_tokens:
        return True
    return bool(
        maker.template and (maker.template.trailing_prompt or maker.dialect.probes.wrapper[0])
    )


def _rows_read_differently(origin: Origin, recipe: Recipe) -> int:
    is_workbook = ".xls" in origin.name.lower()
    count, last_line = 0, None
    for record in origin.records(recipe.reading):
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
