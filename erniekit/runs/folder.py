"""A run's `output_dir`, as any verb reads it. Needs no Paddle."""

import contextlib
import os
import re
from pathlib import Path
from typing import Any

import yaml

from erniekit import hub, registry
from erniekit.errors import ConfigError
from erniekit.files import RUN_MARK, read_json
from erniekit.hub import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from erniekit.models.store.arrays import stored_shapes
from erniekit.models.store.locating import Located, base_of, locate
from erniekit.runs.checkpoints import Checkpoints
from erniekit.runs.metrics import MetricsFile

MARK_VERSION = 1
_OF_PROGRESS = re.compile(r"(checkpoint|model-step|adapter-step)-\d+|last-step|model|adapter")
#: Every release has written these to settings.yaml, and hardly any config states them all.
_ALWAYS_STORED = {"adam_epsilon", "share_prefixes", "too_long", "mix_strategy", "save_total_limit"}


class RunFolder:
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

    def result_or_base(self, base: str, adapter: str | None) -> Located:
        """The model that a config means, with this `output_dir`, base and adapter to go on from."""
        if (result := self.whole_result()) is None:
            return Located(base, hub.adapter_folder(adapter)) if adapter else locate(base)
        # The adapter knows its base by a full path, which holds from any working directory.
        then = self.settings() if self.holds_a_run else {"model_name_or_path": base}
        is_as_trained = base_of(then) == base
        return locate(result, None if is_as_trained else base, if_moved=base)
