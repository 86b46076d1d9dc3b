"""`erniekit init`: a config for the user's file, or starter configs with example data."""

import argparse
import os
import shlex
import shutil
from pathlib import Path
from typing import Any

import yaml

from erniekit.config import load_config
from erniekit.config.loader import given_keys
from erniekit.data.survey import Survey, survey
from erniekit.errors import ConfigError
from erniekit.evaluation.scoring import metrics_for
from erniekit.utils.files import write_text
from erniekit.utils.text import counted, printable, some_of

# In the repository these are links to configs/ and examples/data/, so each file exists once.
_STARTER = Path(__file__).parents[1] / "starter"
_TEXT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
_HELD_OUT_SHARE, _MOST_HELD_OUT_ROWS = 0.2, 200


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="where to write; made if missing")
    parser.add_argument("settings", nargs="*", metavar="key=value", help="more for that config")
    parser.add_argument("--data", metavar="FILE", help="write DIR/train.yaml for this file")
    parser.add_argument("--model", help=f"a hub name or a folder; default: {_TEXT_MODEL}")


def run(options: argparse.Namespace) -> None:
    folder = options.folder.expanduser()
    if options.data:
        _write_config(folder, options.data, options.model, options.settings)
    elif options.model or options.settings:
        raise ConfigError("--model and settings are for a config of your own. Add --data FILE.")
    else:
        _copy_starters(folder)


def _copy_starters(folder: Path) -> None:
    targets = {
        folder / ("configs" if file.suffix == ".yaml" else "examples/data") / file.name: file
        for file in sorted(_STARTER.iterdir())
    }
    _check_new(*targets)
    for target, file in targets.items():
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, target)
        print(f"Wrote {target}")
    print(f"Next: cd {shlex.quote(str(folder))} && erniekit train configs/sft.yaml")
    print("For a file of your own: erniekit init DIR --data FILE")


def _write_config(folder: Path, data: str, model: str | None, overrides: list[str]) -> None:
    _check_new(target := folder / "train.yaml")
    given = load_config(None, [("model_name_or_path", _TEXT_MODEL), *overrides])
    keys = given_keys(None, overrides)
    typed = {key: value for key, value in given.flat().items() if key in keys}
    found = survey(data, given.data, typed.get("stage"))
    model = model or (_VISION_MODEL if found.has_images else _TEXT_MODEL)
    # Full paths, so that the config runs from any working directory.
    config: dict[str, Any] = {
        "model_name_or_path": _full_path(model)
        if os.path.isdir(os.path.expanduser(model))
        else model,
        **({"stage": found.stage} if found.stage != "SFT" else {}),
        "train_dataset_path": [data if data.startswith("hf:") else _full_path(data)],
        **({"columns": found.columns} if found.columns else {}),
        **_evaluation(found, typed),
        "output_dir": _full_path(folder / "output"),
        **typed,
    }
    load_config(None, config)  # What cannot run is not written.
    if "," not in config["train_dataset_path"][0] and "train_dataset_path" not in typed:
        [config["train_dataset_path"]] = config["train_dataset_path"]
    command = f"erniekit train {shlex.quote(str(target))}"
    text = yaml.safe_dump(config, sort_keys=False, allow_unicode=True, width=1 << 20)
    folder.mkdir(parents=True, exist_ok=True)
    heading = "# The steps, the epochs and the learning rate are chosen as the run starts.\n"
    write_text(target, heading + text)
    lines = [f"Wrote {target}, for {counted(found.rows, 'row')}:", ""]
    lines += [*(f"  {line}" for line in text.splitlines()), ""]
    if found.columns:
        lines.append(
            f"The columns are a guess. If they are wrong, delete {target}, and run init again "
            "with columns=prompt:NAME,completion:NAME."
        )
    if found.errors:
        lines.append(
            "Some rows cannot be read. Fix them before you train, or set on_error=skip. "
            f"`erniekit check` lists them all. The first is {found.errors[0]}"
        )
    print(printable("\n".join([*lines, f"Next: {command}"])))


def _evaluation(found: Survey, typed: dict[str, Any]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    rows = min(found.rows, typed.get("max_samples", found.rows))
    if rows > 1 and "eval_dataset_path" not in typed:
        settings["eval_split"] = float(f"{min(_HELD_OUT_SHARE, _MOST_HELD_OUT_ROWS / rows):.1g}")
    if found.answers and found.stage not in ("DPO", "KTO"):
        metrics = metrics_for(found.answers, has_images=found.has_images)
        settings["eval_metrics"] = ", ".join(metrics)
        # A token is at least a byte, so no answer of the file is cut off.
        longest = max(len(answer.text.encode()) for answer in found.answers)
        is_plain = not any(answer.reasoning or answer.tool_calls for answer in found.answers)
        if is_plain and longest < 256:
            settings["max_new_tokens"] = longest + 8
    return settings


def _full_path(path: str | Path) -> str:
    return os.path.abspath(os.path.expanduser(path))


def _check_new(*targets: Path) -> None:
    if existing := [str(target) for target in targets if os.path.lexists(target)]:
        raise ConfigError(f"{some_of(existing, 3)} would be overwritten. Choose another folder.")
