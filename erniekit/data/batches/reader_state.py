"""The stored form of a reader's state: what its position is a position in, and what changed."""

from collections.abc import Mapping
from typing import Any

from erniekit import distributed
from erniekit.data.batches.plan import VERSION, Plan
from erniekit.data.batches.upgrading import has_the_same_rows
from erniekit.errors import ConfigError, DataError
from erniekit.files import json_digest
from erniekit.messages import some_of

#: Ingredients that no user sets.
_OF_THE_RELEASE = ("recipe version", "row formats")


def identity(plan: Plan) -> dict[str, Any]:
    sources = plan.dataset.identity()
    ingredients = plan.dataset.recipe.ingredients()
    return {
        "format_version": plan.version,
        "fingerprint": json_digest([[s["content"] for s in sources], plan.identity()]),
        # The rest only serves to say what changed.
        "sources": sources,
        "order": plan.identity(),
        "ingredients": {name: json_digest(value)[:8] for name, value in ingredients.items()},
    }


def version_of(stored: Mapping[str, Any]) -> int:
    if (version := stored.get("format_version")) not in range(1, VERSION + 1):
        raise ConfigError(
            f"The reader state has format version {version}, and this release reads up to "
            f"version {VERSION}. Use the release that wrote it, or a later."
        )
    return stored["format_version"]


def obstacles(stored: Mapping[str, Any], plan: Plan) -> list[str]:
    """What the user has changed since the state was written. `plan` is in the state's version."""
    current = identity(plan)
    if stored["fingerprint"] == current["fingerprint"]:
        return []
    is_of_this_release = all(
        stored["ingredients"].get(name) == current["ingredients"][name] for name in _OF_THE_RELEASE
    )
    # A field that used to be passed over may have to be left out with `columns` now.
    settings = set(_changed_settings(stored, current)) - {"the mix", "columns"}
    if plan.dataset.recipe.own_parser and stored["format_version"] < 3:
        settings.discard("reader")  # Those releases made its fingerprint in another way.
    if is_of_this_release or settings or len(stored["sources"]) != len(current["sources"]):
        return changes(stored, current)
    reread = [
        has_the_same_rows(then, source, plan.dataset.recipe)
        for then, now, source in zip(stored["sources"], current["sources"], plan.dataset.sources)
        if then["content"] != now["content"]
    ]
    return [] if reread and all(reread) else changes(stored, current)


def check_resumable(changed: list[str]) -> None:
    if changed:
        raise DataError(
            f"Cannot resume, because this changed: {', '.join(changed)}. "
            "Resuming would repeat some rows and skip others. Put it back as it was, or start "
            "anew with another output_dir or with overwrite_output_dir=true."
        )


def check_ranks_agree(state: dict[str, Any]) -> None:
    """Ranks with different plans would train some rows twice and others never."""
    states = distributed.exchange(state)
    others = [
        n for n, other in enumerate(states) if other["fingerprint"] != states[0]["fingerprint"]
    ]
    if others:
        raise DataError(
            f"Rank 0 and rank {some_of(map(str, others))} differ in "
            f"{', '.join(changes(states[0], states[others[0]]))}. "
            "Give every node the same files and settings."
        )


def changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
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
