"""`erniekit export`: a run's result as one whole model that `transformers` loads."""

import argparse
from pathlib import Path

from erniekit.cli import options as shared
from erniekit.data.text.template import ChatTemplate
from erniekit.data.text.tokenizer import Tokenizer
from erniekit.device import select_device
from erniekit.errors import ConfigError
from erniekit.files import atomic_folder, remove_partials
from erniekit.runs.folder import SETTINGS, output_folder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_model(parser)
    parser.add_argument("-o", "--output", type=Path, help="default: export/ in the run's folder")
    parser.add_argument(
        "--dtype",
        choices=("float32", "bfloat16", "float16"),
        default="float32",
        help="default: float32, which rounds nothing of the adapter away",
    )


def run(options: argparse.Namespace) -> None:
    model, config = shared.model_of(options)
    home = (model.adapter or Path(model.base)).parent
    if options.output is None and not (model.adapter or (home / SETTINGS).is_file()):
        raise ConfigError(
            f"There is no finished run in {output_folder(config)}. Train first, or convert "
            f"{model} itself by adding --output DIR."
        )
    target = options.output or home / "export"
    if target.exists() and (target.is_file() or any(target.iterdir())):
        raise ConfigError(f"{target} already exists. Remove it, or choose another --output.")
    select_device("cpu")
    tokenizer = Tokenizer(model.tokenizer)
    has_template = config.data.chat_template or tokenizer.chat_templates()
    template = ChatTemplate(tokenizer, config.data.chat_template) if has_template else None

    from erniekit.models.store import adapters as lora
    from erniekit.models.store import saving

    decoder = lora.load_merged(model)
    remove_partials(target.resolve().parent, target.resolve().name)
    with atomic_folder(target.resolve()) as folder:
        saving.save_model(folder, decoder, options.dtype)
        saving.save_tokenizer(folder, tokenizer, template)
    print(f"Exported {model} to {target}.")
