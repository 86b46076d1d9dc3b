"""A run's curves, from its metrics.jsonl, and their layout as a chart of a page."""

import math
from typing import Any

import numpy as np

_MOST_POINTS = 400

#: Pairs of a step and a value.
Points = list[tuple[float, float]]


def curve(entries: list[dict[str, Any]], key: str) -> Points:
    """Return a metric's (step, value) pairs. For a long run, the means of equal stretches."""
    points = [(e["step"], e[key]) for e in entries if math.isfinite(e.get(key, math.nan))]
    if len(points) <= _MOST_POINTS:
        return points
    return [tuple(part.mean(0).tolist()) for part in np.array_split(np.array(points), _MOST_POINTS)]


def lay_out(lines: dict[str, Points], last: float, *, is_a_score: bool) -> dict[str, Any] | None:
    """Lay out a chart, with coordinates from 0 to 1 and three ticks on the value axis.

    `last` is the step at its right edge. The axis of a score reaches 1.
    """
    values = [value for points in lines.values() for _, value in points]
    if not values:
        return None
    reaches_one = is_a_score and 0 <= min(values) <= max(values) <= 1
    low, high = min(0, *values), max(1 if reaches_one else 0, *values)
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
