"""Whether rows that an earlier release trained on have changed, or are only read otherwise now.

A reader state has its files' digest from version 3 on. For an older one, all that can be known is
whether the source has anything that recipe version 4 began to read differently.
"""

import re
from collections.abc import Mapping
from typing import Any

from erniekit.data.files.record import Record
from erniekit.data.index.dataset import IndexedSource
from erniekit.data.samples.recipe import Recipe

#: Fields that were passed over, tool calls and replies, and a conversation that is a list.
_READ_OTHERWISE = re.compile(
    r"""(?i)["'](loss_weight|masked|step_loss_mask|ipython|has_newline|chosen_messages"""
    r"""|rejected_response|tool\w*|function\w*|arguments|thoughts)\\?["']|\A\s*\["""
)


def has_the_same_rows(stored: Mapping[str, Any], source: IndexedSource, recipe: Recipe) -> bool:
    """`stored` is the source's entry in a state that another recipe version wrote."""
    if "files" in stored:
        return stored["files"] == source.index.manifest["files_digest"]
    return (
        "faulty" in source.index.manifest["rejects"]
        or _is_tokenised_otherwise(recipe)
        or _has_a_row_that_is_read_otherwise(source, recipe)
    )


def _is_tokenised_otherwise(recipe: Recipe) -> bool:
    maker = recipe.maker
    if maker.tokenizer.side_tokens or maker.tokenizer.file.suffix != ".json":
        return True
    if maker.gallery and maker.gallery.processor.answer_tokens:
        return True
    return bool(
        maker.template and (maker.template.unasked_prompt or maker.dialect.probes.wrapper[0])
    )


def _has_a_row_that_is_read_otherwise(source: IndexedSource, recipe: Recipe) -> bool:
    for origin in source.origins:
        last_line = None
        for record in origin.records(recipe.reading):
            if not isinstance(record, Record):
                continue
            values = record.value.values() if isinstance(record.value, dict) else ()
            has_pasted_images = origin.name.lower().count(".xls") and list in map(type, values)
            is_an_alternative, last_line = record.line == last_line and record.value, record.line
            text = record.json_text or repr(record.value)
            if has_pasted_images or is_an_alternative or _READ_OTHERWISE.search(text):
                return True
    return False
