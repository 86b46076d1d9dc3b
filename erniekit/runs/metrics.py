"""metrics.jsonl: a line for each logged step, and one for each evaluation."""

import json
from pathlib import Path
from typing import Any

from erniekit.files import json_lines, naming, write_text


class MetricsFile:
    def __init__(self, path: Path) -> None:
        self.path = path

    def append(self, entry: dict[str, Any]) -> None:
        with naming(self.path), self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(entry) + "\n")

    def latest(self) -> dict[str, Any]:
        """The last value under each name. The evaluation is that of the result's weights."""
        entries = self.entries()
        latest = {name: value for entry in entries for name, value in entry.items()}
        if "best_step" in latest:
            latest |= self.evaluation_at(latest["best_step"]) | {"step": latest["step"]}
        return latest

    def step_of_the_result(self) -> int:
        latest = self.latest()
        return latest.get("best_step", latest.get("step", 0))

    def evaluation_at(self, step: int) -> dict[str, Any]:
        return next((e for e in self.entries() if e["step"] == step and "eval_loss" in e), {})

    def forget_after(self, step: int, last_evaluated: int) -> None:
        """Drop the lines that a run which goes on from `step` will write again."""
        kept = [
            json.dumps(entry) + "\n"
            for entry in (self.entries() if step else ())
            if entry["step"] <= (step if "loss" in entry else last_evaluated)
            and "best_step" not in entry
        ]
        write_text(self.path, "".join(kept))

    def entries(self) -> list[dict[str, Any]]:
        return json_lines(self.path)
