"""`erniekit export`: a run's result as one whole model, with its adapter merged."""

import argparse
from pathlib import Path

from erniekit.checkpoint import provenance
from erniekit.checkpoint.output_files import check_outside_runs
from erniekit.checkpoint.run_dir import RunDir
from erniekit.cli import options as shared
from erniekit.commands.model_card import CARD, build_model_card
from erniekit.config.runtime import Runtime
from erniekit.data.images.processor import load_image_processor
from erniekit.data.tokenization.chat_template import ChatTemplate
from erniekit.data.tokenization.renderer import ChatRenderer
from erniekit.data.tokenization.tokenizer import Tokenizer
from erniekit.device import select_device
from erniekit.errors import ConfigError
from erniekit.hub import NOTE
from erniekit.utils.files import atomic_folder, remove_partials, write_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_model(parser)
    parser.add_argument("-o", "--output", type=Path, help="default: export/ in the run's folder")
    parser.add_argument(
        "--dtype",
        choices=("float32", "bfloat16", "float16"),
        default="float32",
        help="default: float32, which rounds nothing of the adapter away",
    )
    parser.add_argument(
        "--include-prompts",
        action="store_true",
        help="keep the training rows' tools, and quote the system prompt in the card",
    )


def run(options: argparse.Namespace) -> None:
    model, config, prompting, *_ = shared.target_of(options)
    source = model.adapter or Path(model.base)
    home = RunDir(source.parent)
    file, names, _ = shared.sorted_words(options)
    # Before its run has ended, a config means the model that it starts from, which is another's.
    is_start = file and not names and not RunDir(config.finetuning.output_dir).result
    if options.output is None and (is_start or not (model.adapter or home.holds_a_run)):
        raise ConfigError(
            f"There is no finished run in {config.finetuning.output_dir}. Train first, or convert "
            f"{model} itself by adding --output DIR."
        )
    target = options.output or home.export
    if not options.output and (provenance.is_checkpoint(source) or "-step-" in source.name):
        target = target.with_name(f"export-{source.name}")
    check_outside_runs("--output", target)
    if target.exists() and (target.is_file() or any(target.iterdir())):
        raise ConfigError(f"{target} already exists. Remove it, or choose another --output.")
    select_device("cpu")
    tokenizer = Tokenizer(model.tokenizer)
    has_template = config.data.chat_template or tokenizer.chat_templates()
    template = ChatTemplate(tokenizer, config.data.chat_template) if has_template else None
    is_plain_text = config.finetuning.stage == "PT"
    renderer = ChatRenderer(tokenizer, template) if template and not is_plain_text else None
    usual = prompting.get("usual", {})
    tools = None if options.include_prompts else usual.pop("tools", None)

    from erniekit.checkpoint import saving
    from erniekit.checkpoint.loading import empty_model
    from erniekit.checkpoint.model_files import ModelFiles
    from erniekit.checkpoint.saving import publish
    from erniekit.checkpoint.tuned_model import merged_weights, tuned_files

    base = ModelFiles(model.base)
    files = tuned_files(base, model.adapter)
    runtime = Runtime(device="cpu", corrects_routing=config.finetuning.moe_use_aux_free)
    layout, weights = empty_model(files, runtime), merged_weights(base, model.adapter, runtime)
    remove_partials(target.resolve())
    with atomic_folder(target.resolve()) as folder:
        saving.save_model(folder, layout, weights, files, options.dtype)
        saving.save_tokenizer(folder, tokenizer, template, files)
        saving.save_side_files(folder, files, template)
        publish(folder, tokenizer, renderer, load_image_processor(tokenizer, config.data))
        name = home.path.resolve().name if options.output is None else target.resolve().name
        write_text(
            folder / CARD,
            build_model_card(
                model, name, options.dtype, prompting, quotes_prompt=options.include_prompts
            ),
        )
        start = model.adapter and provenance.recorded_start(model.adapter)
        if prompting or start:  # An export is for others, so it names no folder of this machine.
            digest = {"digest": start["digest"]} if start else None
            provenance.write_note(folder, None, prompting, start=digest)
    print(f"Exported {model} to {target}.")
    if prompting.get("system") or usual.get("system"):
        print(
            f"Its {NOTE} has the system prompt, which erniekit gives it unasked. To leave that "
            "out, add system=null."
        )
    if tools:
        print("It leaves out the training rows' tools. --include-prompts keeps them.")
    if model.adapter and options.dtype != "float32":
        print(
            f"Warning: {options.dtype} rounds small updates away, so this may be nearer to the "
            "base than the model that was trained. Compare the two with `erniekit eval`."
        )
