"""A run's `output_dir` as any command reads it: metrics, checkpoints and result."""

import contextlib
import itertools
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from erniekit import hub, registry
from erniekit.checkpoint.provenance import ModelPaths, base_of, locate
from erniekit.checkpoint.side_files import foreign_files
from erniekit.errors import ConfigError
from erniekit.hub import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CHECKPOINT_STATE
from erniekit.models.safetensors_io import stored_shapes
from erniekit.utils.files import (
    RUN_MARK,
    atomic_folder,
    file_digest,
    json_lines,
    naming,
    read_json,
    remove_folder,
    write_json,
    write_text,
)


class MetricsFile:
    """metrics.jsonl: a line for each logged step, and one for each evaluation."""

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


# WAS-MODULE-DOC Checkpoint folders: committing, finding and rotating them. Imports no Paddle.
#
# checkpoint-N/
#   state.json             format version, step, reader state, settings, model, file digests
#   weights.safetensors    the trained parameters by layer path: with LoRA, only the adapter
#   moment1.safetensors    and so on, one file for each kind of optimizer state
#   reference.safetensors  DPO and KTO: the reference log-probabilities
#   tokenizer.json         and so on, where the base's tokenizer would not do
#
# The end of a run gets one beyond `save_total_limit`. Once the result is there, that is renamed to
# last-step/, where only a longer run or a damaged result looks for it.


CHECKPOINT_VERSION = 1


class Checkpoints:
    def __init__(self, output: Path) -> None:
        self._output, self.last_step = output, output / "last-step"

    def folder(self, step: int) -> Path:
        return self._output / f"checkpoint-{step}"

    def newest(self, *, or_last_step: bool = False) -> tuple[dict[str, Any] | None, list[Path]]:
        """The state of the newest checkpoint that is whole, and the newer ones that are not."""
        if or_last_step and (state := whole_state(self.last_step)):
            return state, []
        damaged: list[Path] = []
        for step in self._steps():
            if state := self._state(step):
                return state, damaged
            damaged.append(self.folder(step))
        return None, damaged

    @contextmanager
    def committing(
        self, state: dict[str, Any], keep: int, best: int | None = None
    ) -> Iterator[Path]:
        """Yield a folder for the tensors. Old checkpoints go only once this one is whole."""
        with written(self.folder(state["step"]), state) as folder:
            yield folder
        spared = {state["step"], best} & set(self._steps())
        others = [step for step in self._steps() if step < state["step"] and step not in spared]
        for step in others[max(0, keep - len(spared)) :]:
            if not foreign_files(self.folder(step)):  # Whoever put a file there means to keep it.
                remove_folder(self.folder(step))

    def take_last_step(self, step: int) -> None:
        """Makes it the checkpoint of this step, or removes it if it is another's."""
        if (whole_state(self.last_step) or {}).get("step") == step:
            discard(self.folder(step))
            self.last_step.rename(self.folder(step))
        discard(self.last_step)

    def is_whole(self, step: int) -> bool:
        return self._state(step) is not None

    def _state(self, step: int) -> dict[str, Any] | None:
        state = whole_state(self.folder(step))
        return state if state and state.get("step") == step else None

    def _steps(self) -> list[int]:
        names = (path.name for path in self._output.iterdir())
        matches = (re.fullmatch(r"checkpoint-([1-9]\d*)", name) for name in names)
        return sorted((int(match[1]) for match in matches if match), reverse=True)


@contextmanager
def written(target: Path, state: dict[str, Any]) -> Iterator[Path]:
    discard(target)  # Only a damaged one can be there: a whole one is resumed.
    with atomic_folder(target) as folder:
        yield folder
        files = {path.name: file_digest(path) for path in sorted(folder.iterdir())}
        versioned = {"format_version": CHECKPOINT_VERSION, **state, "files": files}
        write_json(folder / CHECKPOINT_STATE, versioned)


def discard(folder: Path) -> None:
    """Delete a checkpoint or a result. One that holds a user's file gets another name instead."""
    if foreign_files(folder):
        names = (folder.with_name(f"{folder.name}-kept-{number}") for number in itertools.count(1))
        folder.rename(next(name for name in names if not os.path.lexists(name)))
    else:
        remove_folder(folder)


def whole_state(folder: Path) -> dict[str, Any] | None:
    """None if any file of the checkpoint is missing or damaged."""
    try:
        state = read_json(folder / CHECKPOINT_STATE)
        if state["format_version"] <= CHECKPOINT_VERSION:
            is_whole = all(file_digest(folder / n) == d for n, d in state["files"].items())
            return state if is_whole else None
    except (OSError, ValueError, KeyError, TypeError):
        return None
    raise ConfigError(
        f"{folder} has format version {state['format_version']}, from a later release. "
        "Upgrade erniekit to resume it."
    )


MARK_VERSION = 1
_OF_PROGRESS = re.compile(r"(checkpoint|model-step|adapter-step)-\d+|last-step|model|adapter")
#: Every release has written these to settings.yaml, and hardly any config states them all.
_ALWAYS_STORED = {"adam_epsilon", "share_prefixes", "too_long", "mix_strategy", "save_total_limit"}


class RunDir:
    """A run's `output_dir`, as any verb reads it. Needs no Paddle."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        #: Says that the folder is a run's, and which of `charts` that run made.
        self.mark_file = self.path / RUN_MARK
        self.settings_file = self.path / "settings.yaml"
        #: A state of the reader, which says what data the run was started on.
        self.reader_file = self.path / "reader.json"
        #: Which of the settings were chosen as defaults.
        self.defaults_file = self.path / "defaults.json"
        self.skipped_file = self.path / "skipped-rows.jsonl"
        self.metrics = MetricsFile(self.path / "metrics.jsonl")
        self.checkpoints = Checkpoints(self.path)
        self.charts = {name: self.path / name for name in registry.TRACKERS}
        self.tracking_file, self.export = self.path / "tracking-id", self.path / "export"
        self.report = self.path / "report.html"
        #: The answers to the evaluation rows, by `before` and `after`.
        self.answers = {when: self.path / f"answers-{when}.jsonl" for when in ("before", "after")}
        self.model, self.adapter = self.path / "model", self.path / "adapter"

    @property
    def holds_a_run(self) -> bool:
        return os.path.isfile(self.settings_file) and self.is_ours

    @property
    def is_ours(self) -> bool:
        """Whether a run has begun here. One of an earlier release has no mark."""
        if os.path.isfile(self.mark_file):
            return True
        with contextlib.suppress(ConfigError, OSError):
            # A copy of settings.yaml is a config, so that file alone does not make a run.
            results = (
                path / name for path in self.progress() for name in (hub.NOTE, hub.CHECKPOINT_STATE)
            )
            has_output = any(map(os.path.isfile, (self.reader_file, *results)))
            return has_output and self.settings().keys() >= _ALWAYS_STORED
        return False

    def mark(self) -> dict[str, Any]:
        """Empty for a run of an earlier release."""
        mark = {}
        with contextlib.suppress(ConfigError, OSError, TypeError, ValueError):
            mark = dict(read_json(self.mark_file))
        if mark.get("format_version", 1) > MARK_VERSION:
            raise ConfigError(f"{self.path} was written by a later release. Upgrade erniekit.")
        return mark

    def writes(self, name: str) -> bool:
        """Whether a run writes a file or folder of this name. It never touches any other."""
        return bool(_OF_PROGRESS.fullmatch(name)) or self.path / name in self.records()

    def records(self) -> list[Path]:
        """The files that a run writes beside its folders, whether they exist or not."""
        return [
            *(self.mark_file, self.settings_file, self.reader_file, self.defaults_file),
            *(self.skipped_file, self.metrics.path, self.tracking_file),
            *(self.report, *self.answers.values()),
        ]

    @property
    def result(self) -> Path | None:
        """The tuned model or adapter. It appears whole, as a run's last act."""
        return next((path for path in (self.model, self.adapter) if path.is_dir()), None)

    def progress(self) -> list[Path]:
        """The checkpoints, the results from before the run was made longer, and then the result."""
        paths = [path for path in self.path.glob("*") if _OF_PROGRESS.fullmatch(path.name)]
        return sorted(paths, key=lambda path: (path in (self.model, self.adapter), path))

    def own_charts(self) -> list[Path]:
        """A user may keep folders of the same names here, from other runs."""
        names = self.mark().get("charts", [])
        if self.holds_a_run and not self.mark_file.exists():
            settings = self.settings()
            names = [] if settings.get("logging_dir") else settings.get("report_to", ["visualdl"])
        return [path for name, path in self.charts.items() if name in names]

    def findings(self) -> list[Path]:
        return [path for path in (self.report, *self.answers.values()) if path.exists()]

    def settings(self) -> dict[str, Any]:
        try:
            return dict(yaml.safe_load(self.settings_file.read_text(encoding="utf-8")))
        except (yaml.YAMLError, TypeError, ValueError):
            raise ConfigError(
                f"{self.settings_file} is damaged. Restore the file, or choose another output_dir."
            ) from None

    def damage_to_result(self) -> Path | None:
        """A file of the result that is missing or cannot be read."""
        result = self.result
        assert result is not None
        file = result / hub.SHARD_INDEX
        try:
            if result == self.adapter:
                needed = [result / ADAPTER_CONFIG, result / ADAPTER_WEIGHTS]
            else:
                weights = hub.weight_files(result) or [result / "model.safetensors"]
                needed = [result / "config.json", *weights]
            for file in {*needed, *result.glob("*.json")}:
                (read_json if file.suffix == ".json" else stored_shapes)(file)
        except (ConfigError, FileNotFoundError):
            return file
        return None

    def whole_result(self) -> Path | None:
        """`result`, for a verb that is about to use it."""
        if self.holds_a_run and self.result and (damaged := self.damage_to_result()):
            raise ConfigError(
                f"{damaged} is missing or damaged. Restore it, or run the same `erniekit train` "
                "again, which saves it from the last checkpoint."
            )
        return self.result

    def result_or_base(self, base: str, adapter: str | None) -> ModelPaths:
        """The model that a config means, with this `output_dir`, base and adapter to go on from."""
        if (result := self.whole_result()) is None:
            return ModelPaths(base, hub.adapter_folder(adapter)) if adapter else locate(base)
        # The adapter knows its base by a full path, which holds from any working directory.
        then = self.settings() if self.holds_a_run else {"model_name_or_path": base}
        is_as_trained = base_of(then) == base
        return locate(result, None if is_as_trained else base, if_moved=base)
