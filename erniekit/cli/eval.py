"""`erniekit eval`: score the run's result, or else the base model, on the evaluation data."""

import argparse
import json
import sys
from typing import Any

from erniekit import distributed
from erniekit.cli import options as shared
from erniekit.config import Config
from erniekit.errors import ConfigError
from erniekit.messages import printable
from erniekit.models.store.locating import Located, locate
from erniekit.training import startup


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_config(parser)
    shared.add_json(parser)


def run(options: argparse.Namespace) -> int:
    config = shared.config_of(options)
    if not config.data.has_eval_data:
        raise ConfigError("There is no evaluation data. Set eval_dataset_path or eval_split.")
    with startup.on_device(config.finetuning.device):
        # `output_dir` may be local to the first node, and all ranks must score the same model.
        model = shared.result_or_base(config)
        if len(set(distributed.exchange(str(model)))) > 1:
            raise ConfigError(
                f"Not every node has {model}. Copy it there, or evaluate on one node."
            )
        result = _evaluate(config, model)

    from erniekit.evaluation.by_source import describe

    if distributed.rank() == 0:
        text = f"Model: {model}\nEvaluation loss: {describe(result)}"
        print(json.dumps({"model": str(model), **result}) if options.json else printable(text))
    return 0


def _evaluate(config: Config, model: Located) -> dict[str, Any]:
    reader = startup.open_reader(config, "eval")
    for _, note in reader.as_stream().plan.dataset.notes() if distributed.rank() == 0 else ():
        print(printable(note), file=sys.stderr)
    startup.checked_model_folder(model.base, reader)

    from erniekit.evaluation.by_source import Evaluation
    from erniekit.losses.preference import PreferenceLoss, objective_of
    from erniekit.models.store.adapters import load_merged
    from erniekit.training import hardware

    settings, _ = hardware.for_device(config.finetuning, reader.device)
    objective, dtype = objective_of(settings), hardware.weight_dtype(settings)
    evaluation = Evaluation(reader, objective, settings.max_evaluate_steps)
    if isinstance(objective, PreferenceLoss) and objective.needs_reference:
        evaluation.add_references(load_merged(locate(config.model.model_name_or_path), dtype))
    return evaluation.run(load_merged(model, dtype))
