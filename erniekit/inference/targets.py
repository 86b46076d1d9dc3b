"""The model that a user has named, and how it is opened for generation.

A `Target` is that model with its settings. A `ModelLoader` opens its tokenizer and config, and
later its weights. Importing this module does not import Paddle.
"""

import dataclasses
import os
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from erniekit.checkpoint.resolve import Overrides, ResolvedModel, resolve_model
from erniekit.config import DataArguments
from erniekit.config.loader import given_keys, overridden_keys
from erniekit.config.runtime import Runtime
from erniekit.config.validators import CONSTRAINT_KEYS
from erniekit.data.samples.prompts import PromptParser
from erniekit.device import import_paddle, prepare_device
from erniekit.device_memory import explain_whole_model_oom
from erniekit.distributed import ParallelDims, under_launcher
from erniekit.errors import ConfigError
from erniekit.inference.sampling_params import SamplingParams
from erniekit.readers.base import build_preprocessor, reader_class
from erniekit.utils.process import CRASH_SIGNALS, preserve_signal_handlers
from erniekit.utils.text import excerpt

if TYPE_CHECKING:
    from erniekit.checkpoint.model_files import ModelFiles
    from erniekit.models.model import Model

_SAMPLING_OPTIONS = tuple(field.name for field in dataclasses.fields(SamplingParams))

PathLike = str | os.PathLike[str]
#: Gets each note and warning that a command would print.
NoteCallback = Callable[[str], None]


def ignore_note(note: str) -> None:
    """Do nothing: the `on_note` of a caller that wants no notes."""


class Target(NamedTuple):
    """A resolved model, with the name and settings that the user gave for it."""

    resolved: ResolvedModel
    name: str | None
    config_file: str | None
    overrides: Overrides
    #: Wins over the model's default system prompt. An empty one means none.
    system: str | None = None
    #: The sampling options that the user gave.
    sampling: Mapping[str, Any] = {}

    @classmethod
    def from_path(
        cls,
        path: PathLike | None,
        settings: Mapping[str, Any],
        config: PathLike | None = None,
        *,
        allow_code: bool = False,
        reads_its_data: bool = False,
    ) -> "Target":
        """Resolve a run's folder, checkpoint, adapter, model or YAML config, with YAML keys.

        `config` is a YAML file with the settings for that model. `reads_its_data` says that the
        command reads the run's own data files.
        """
        name = os.fspath(path) if path else None
        file = os.fspath(config) if config else None
        if name and not file and name.lower().endswith((".yaml", ".yml")):
            name, file = None, name
        overrides = list(settings.items())
        resolved = resolve_model(
            name, file, overrides, reads_its_data=reads_its_data, allows_code=allow_code
        )
        return cls(resolved, name, file, overrides, settings.get("system"))

    @classmethod
    def for_generation(
        cls,
        target: "PathLike | Target",
        options: Mapping[str, Any],
        config: PathLike | None,
        *,
        allow_code: bool = False,
    ) -> "Target":
        """Like `from_path`, for a mix of sampling options and YAML keys. A `Target` has both."""
        if isinstance(target, Target):
            return target
        settings = {k: v for k, v in options.items() if k not in _SAMPLING_OPTIONS}
        target = cls.from_path(target, settings, config, allow_code=allow_code)
        return target._replace(sampling=sampling_options(options))

    def check_one_process(self, command: str) -> None:
        """Refuse several ranks. A config's ranks are meant for training, and so are ignored."""
        args = self.resolved.config.finetuning
        sets_ranks = overridden_keys(self.overrides) & {"nproc_per_node", "nnodes"}
        is_a_rank = under_launcher() and ParallelDims.from_env().world_size > 1
        if is_a_rank or (sets_ranks and (args.nproc_per_node, args.nnodes) != (1, 1)):
            raise ConfigError(
                f"{command} runs in one process, so nproc_per_node and a launcher do not apply. "
                "Start one for each accelerator, with --device gpu:0, gpu:1 and so on."
            )

    def sampling_params(self, **defaults: Any) -> SamplingParams:
        """Combine the sampling options, the settings of the same names, and these defaults."""
        args = self.resolved.config.finetuning
        if "seed" in given_keys(self.config_file, self.overrides):
            defaults["seed"] = args.seed
        for key in overridden_keys(self.overrides) & {
            "max_new_tokens",
            "temperature",
            *CONSTRAINT_KEYS,
        }:
            defaults[key] = getattr(args, key)
        if self.sampling.keys() & CONSTRAINT_KEYS:  # An answer follows one constraint.
            defaults |= dict.fromkeys(CONSTRAINT_KEYS)
        options = sampling_options({**defaults, **self.sampling})
        return SamplingParams.from_options(
            options, self.resolved.trained_answers.get("classes", ())
        )


def sampling_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Pick the sampling options that have a value."""
    return {k: v for k, v in options.items() if k in _SAMPLING_OPTIONS and v is not None}


class ModelLoader:
    """Opens a target's processor and config at once, and its weights only in `load`."""

    def __init__(
        self, target: Target, on_note: NoteCallback = ignore_note, *, reads_files: bool = False
    ) -> None:
        """With `reads_files`, prompts come from data files, read as the run read its own."""
        config, args = target.resolved.config, target.resolved.config.finetuning
        self.paths = target.resolved.model
        self._on_note = on_note
        #: What all training rows had in common: `system`, `tools` and template `switches`.
        self.prompt_defaults = target.resolved.prompting.get("usual", {})
        self.trained_answers = target.resolved.trained_answers
        with preserve_signal_handlers(CRASH_SIGNALS):
            import_paddle()
        self.device = prepare_device(args.device)  # A wrong one fails before anything is fetched.
        self.runtime = Runtime.from_args(args, self.device, ParallelDims.from_env())
        from erniekit.checkpoint.model_files import ModelFiles
        from erniekit.checkpoint.tuned_model import check_is_language_model, read_score_head

        self._base_files = ModelFiles(self.paths.base)
        check_is_language_model(self.paths, read_score_head(self._base_files, self.paths.adapter))
        data = with_prompt_defaults(target.resolved, target.system, on_note)
        if reads_files:
            reader = reader_class(args.data_stage, data.reader, config.model.base)
        else:
            reader = reader_class("SFT", None, config.model.base)
            data = dataclasses.replace(data, columns=(), image_root=None, tools=())
        self.preprocessor = build_preprocessor(reader, config.model.base, data)
        self.processor = self.preprocessor.processor
        self.prompt_parser = PromptParser(self.preprocessor, is_strict=reads_files)
        #: The most tokens that the model was made for. Infinite if its config does not say.
        self.context_length = self._base_files.max_context
        #: The most that it can be given at all, which is infinite for all but a few models.
        self.max_length = self._base_files.config.max_length

    @cached_property
    def files(self) -> "ModelFiles":
        """The base model's files, with the vocabulary and head that tuning gave it."""
        from erniekit.checkpoint.tuned_model import tuned_model_files

        vocab_size = self.processor.tokenizer.required_vocab_size
        return tuned_model_files(self._base_files, self.paths.adapter, vocab_size)

    def load(self, *, merge_adapter: bool) -> "Model":
        """Load the weights onto the device."""
        from erniekit.checkpoint.tuned_model import load_for_generation

        self._on_note(f"Model: {self.paths}, on {self.device}. Loading the weights ...")
        vocab_size = self.files.config.vocab_size
        with explain_whole_model_oom(prepare_device(self.device)):
            return load_for_generation(
                self._base_files, self.paths.adapter, self.runtime, vocab_size, merges=merge_adapter
            )


def with_prompt_defaults(
    resolved: ResolvedModel, system: str | None, on_note: NoteCallback
) -> DataArguments:
    """Add the training rows' system prompt and template switches, unless others are given."""
    data, defaults = resolved.config.data, resolved.prompting.get("usual", {})
    if system is None and not data.system and "system" in defaults:
        system = defaults["system"]
        on_note(
            f"The default system prompt is the training rows': {excerpt(system)}"
            if system
            else "The training rows differed in their system prompts. --system gives one."
        )
    if switches := defaults.get("switches"):
        variables = switches | dict(data.chat_template_kwargs)
        data = dataclasses.replace(data, chat_template_kwargs=tuple(variables.items()))
    return data if system is None else dataclasses.replace(data, system=system or None)
