"""The plan in figures: what `prepare` prints, and what `check` shows."""

from collections import Counter
from typing import Any

from erniekit.data.batches.plan import Plan, count_entries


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
