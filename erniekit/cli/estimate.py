"""`erniekit estimate`: the memory that training would need, without the weights or the card."""

import argparse
import dataclasses
import json

from erniekit.cli import options as shared
from erniekit.cli.plans import kept_defaults, open_datasets, training_stream
from erniekit.config import FinetuningArguments
from erniekit.config.runtime import Runtime
from erniekit.device import accelerator_counts, import_paddle, select_device, take_device
from erniekit.device_memory import format_bytes, parse_bytes
from erniekit.distributed import ParallelDims
from erniekit.training import defaults
from erniekit.utils.text import counted, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_config(parser)
    parser.add_argument(
        "--memory", metavar="SIZE", help="of each device, such as 24GB; default: what this one has"
    )
    shared.add_json(parser)


def run(options: argparse.Namespace) -> None:
    config = shared.config_of(options)
    given = None if options.memory is None else parse_bytes(options.memory)
    settings, is_here = _on_this_machine(config.finetuning)
    dataset = open_datasets(config)["train"]
    dataset.enforce_policies()
    stream = training_stream(settings, dataset)

    from erniekit.checkpoint.model_files import ModelFiles
    from erniekit.checkpoint.trainable_model import TrainableModel
    from erniekit.diagnostics.memory_budget import DeviceSpec, MemoryBudget

    files, ranks = ModelFiles(config.model.base), stream.batch_layout.world_size
    kept = kept_defaults(config)
    config, stream, _ = defaults.resolve(config, stream, files.shape.hidden_size, kept)
    runtime = Runtime.of(
        settings, settings.device, ParallelDims(), trains=True, has_bf16=None if is_here else True
    )
    runtime.check_trainable(ranks, is_lora=config.model.fine_tuning == "LoRA")
    card = (
        DeviceSpec.here(runtime, files.shape.head_dim, ranks // settings.nnodes)
        if is_here
        else DeviceSpec()
    )
    card = dataclasses.replace(card, capacity=given or card.capacity)
    select_device("cpu")
    subject = TrainableModel(
        files, config.model, dataset.processor.tokenizer, Runtime(device="cpu")
    )
    budget = MemoryBudget(subject, stream, settings, runtime, card)
    if options.json:
        remedies = budget.remedies(card.capacity) if card.capacity and not budget.fits else []
        report = {
            "device": runtime.kind,
            "ranks": ranks,
            "compute_type": runtime.compute_dtype,
            "quantisation": runtime.quantisation,
            "peak_bytes": budget.peak,
            "parts": budget.parts,
            "memory_bytes": card.capacity,
            "fits": budget.fits,
            "remedies": [remedy._asdict() for remedy in remedies],
        }
        print(json.dumps(report))
        return
    lines = [
        f"{files.name} ({settings.stage}, {config.model.fine_tuning}) on {runtime.kind}, "
        f"{counted(ranks, 'rank')}, in {runtime.compute_dtype}"
        + f", with frozen projections in {runtime.quantisation}"
        * bool(runtime.quantisation),
        f"Peak memory on each device: about {format_bytes(budget.peak)}",
        *(f"  {name:12}{format_bytes(size):>12}" for name, size in budget.parts.items()),
    ]
    if not budget.parts["gradients"]:
        lines.append("The peak comes before the gradients, which take the activations' place.")
    if not is_here:
        lines.append("No such card is here, so this takes it to have bfloat16 and FlashMask.")
    if card.capacity is None:
        lines.append("Add --memory 24GB to see which settings fit a size.")
    elif budget.fits:
        lines.append(f"It fits in {format_bytes(card.capacity)}.")
    else:
        lines.append(f"It does not fit. {budget.advice(card.capacity)}")
    print(printable("\n".join(lines)))


def _on_this_machine(run: FinetuningArguments) -> tuple[FinetuningArguments, bool]:
    """The settings with each `auto` decided, and whether this machine has their device."""
    device = import_paddle().get_device() if run.device == "auto" else run.device
    cards = accelerator_counts().get(device.partition(":")[0], 0)
    is_here = device == "cpu" or cards > 0
    processes = max(1, cards) if run.nproc_per_node == "auto" else run.nproc_per_node
    device = take_device(device) if is_here else device
    return dataclasses.replace(run, device=device, nproc_per_node=processes), is_here
