"""report.html, from what a run's folder holds. The page has no script, and fetches nothing."""

import functools
import math
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from erniekit.checkpoint.run_dir import RunDir
from erniekit.data.images.files import thumbnail
from erniekit.evaluation.verdict import Verdict, cell_text, compared, figures_in, tables_in
from erniekit.training.defaults import chosen_earlier
from erniekit.utils.files import json_lines
from erniekit.utils.text import printable

_WORST_ROWS = 25
_MOST_POINTS = 400
_SHOWN_SETTINGS = (
    *("model_name_or_path", "stage", "fine_tuning", "train_dataset_path", "eval_dataset_path"),
    *("eval_split", "max_samples", "samples_per_step", "batch_size", "global_batch_size"),
    *("gradient_accumulation_steps", "num_train_epochs", "max_steps", "learning_rate"),
    *("lr_scheduler_type", "warmup_steps", "warmup_ratio", "lora_rank", "max_seq_len"),
)

_Points = list[tuple[int, float]]


def build_report(folder: RunDir, step: int, verdict: Verdict) -> str:
    """`step` is the one whose weights are the result."""
    entries, settings = folder.metrics.entries(), folder.settings()
    before, after = (folder.metrics.evaluation_at(number) for number in (0, step))
    last = max((entry["step"] for entry in entries), default=step)
    series = {name: {"evaluation": _points(entries, f"eval_{name}")} for name in figures_in(after)}
    for name in (
        "loss",
        *series,
        "moe_aux_loss",
        "expert_load_max",
        "idle_experts",
        "grad_norm",
        "learning_rate",
    ):
        series[name] = {"training": _points(entries, name), **series.get(name, {})}
    earlier = {(a["row"], a["question"]): a for a in json_lines(folder.answers["before"])}
    answers = sorted(json_lines(folder.answers["after"]), key=lambda answer: answer["quality"])
    imperfect = [answer for answer in answers if answer["quality"] < 1]
    page = _template().render(
        name=folder.path.resolve().name,
        verdict=verdict,
        step=step,
        last=last,
        settings=_shown_settings(settings),
        chosen=chosen_earlier(folder),
        after=after,
        comparison=compared({"before": before, "after": after}),
        tables=list(tables_in(after)),
        charts={
            name: chart for name, lines in series.items() if (chart := _chart(name, lines, last))
        },
        is_scored=any(answer["scores"] for answer in answers),
        counts=(len(imperfect), len(answers)),
        rows=[
            (earlier.get((a["row"], a["question"])), a)
            for a in imperfect[:_WORST_ROWS] or answers[:3]
        ],
    )
    return printable(page)


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"cell": cell_text, "thumbnail": thumbnail}
    return environment.from_string(Path(__file__).with_name("report.jinja").read_text("utf-8"))


def _shown_settings(settings: dict[str, Any]) -> dict[str, Any]:
    idle = {"num_train_epochs" if settings["max_steps"] > 0 else "max_steps"}
    if settings["fine_tuning"] != "LoRA" or settings["adapter_name_or_path"]:
        idle.add("lora_rank")
    return {key: settings[key] for key in _SHOWN_SETTINGS if settings[key] and key not in idle}


def _points(entries: list[dict[str, Any]], key: str) -> _Points:
    """Of a long run, the means of equal stretches."""
    points = [(e["step"], e[key]) for e in entries if math.isfinite(e.get(key, math.nan))]
    if len(points) <= _MOST_POINTS:
        return points
    return [tuple(part.mean(0)) for part in np.array_split(np.array(points), _MOST_POINTS)]


def _chart(title: str, lines: dict[str, _Points], last: int) -> dict[str, Any] | None:
    """With coordinates from 0 to 1, and a mark for each end and the middle of the value's axis."""
    values = [value for points in lines.values() for _, value in points]
    if not values:
        return None
    is_a_score = title != "loss" and not lines["training"] and 0 <= min(values) <= max(values) <= 1
    low, high = min(0, *values), max(is_a_score, *values)
    unit = 10 ** math.floor(math.log10((high - low) or 1)) / 5
    low, high = math.floor(low / unit) * unit, math.ceil(high / unit - 1e-9) * unit
    span = (high - low) or 1
    return {
        "lines": {
            name: [(step / last, (value - low) / span, step, value) for step, value in points]
            for name, points in lines.items()
            if points
        },
        "marks": [(share, f"{low + share * span:.3g}") for share in (0, 0.5, 1)],
    }
