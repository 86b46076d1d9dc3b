"""Load a tuned model: its base, checked to be the right one, with an adapter or a checkpoint."""

import contextlib
import logging
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import paddle
from numpy.typing import NDArray

from erniekit import hub
from erniekit.checkpoint import provenance
from erniekit.checkpoint.loading import WeightLoader, empty_model, to_array
from erniekit.checkpoint.model_files import ModelFiles, with_embeddings, with_score_head
from erniekit.checkpoint.paddle_lora import PaddleAdapter
from erniekit.checkpoint.peft import PeftAdapter
from erniekit.checkpoint.provenance import absolute_model_name
from erniekit.checkpoint.training_state import CheckpointState, is_checkpoint
from erniekit.checkpoint.tuned_weights import TunedWeights, assign_tuned_weights, read_checkpoint
from erniekit.config.runtime import Runtime
from erniekit.errors import ConfigError
from erniekit.hub import HubName
from erniekit.models.config import ScoreHeadConfig
from erniekit.models.layers import Embedding, get_quantized, set_quantized
from erniekit.models.lora import get_adapters, merge
from erniekit.models.model import Model
from erniekit.models.safetensors_io import Arrays
from erniekit.models.trainable import EmbeddingSpec, TrainableSpec, TrainableTokens
from erniekit.ops.collectives import ModelGroups
from erniekit.utils.files import read_json
from erniekit.utils.process import host_memory_limit
from erniekit.utils.text import printable, some_of


def check_base(result: Path, base: ModelFiles) -> None:
    """Raise if a result or checkpoint was tuned from another model, by whatever it records."""
    changed = []
    if recorded := provenance.recorded_base(result):
        changed = provenance.differences(recorded, base.identity)
    elif state := provenance.find_run_state(result):
        changed = base_differences(state, base)
    elif config := hub.adapter_config(result):
        _check_named_base(config, base)
    if changed:
        message = (
            f"{result} was tuned from another model than {base.name} is now: its base has changed "
            f"({some_of(changed)}). Name the original with model_name_or_path=..., or train again. "
        )
        if not is_checkpoint(result):
            message += f"To use this one all the same, delete {result / hub.METADATA_FILE}."
        raise ConfigError(message)


def base_differences(state: CheckpointState, base: ModelFiles) -> list[str]:
    """Return what differs between a checkpoint's base and this one."""
    if state.model_identity:
        return provenance.differences(state.model_identity, base.identity)
    return [] if state.model_digest == base.short_digest() else ["weights"]


def _check_named_base(config: Path, base: ModelFiles) -> None:
    """Check the base of another tool's adapter, whose `config` records only the base's name."""
    adapter, named = config.parent, read_json(config).get("base_model_name_or_path") or ""
    theirs, ours = HubName.parse(named), HubName.parse(base.name)
    is_same_name = absolute_model_name(named) == absolute_model_name(base.name)
    if theirs and ours:  # Mirrors, and copies that `bitsandbytes` quantised, have the same model.
        is_another = _model_name(theirs) != _model_name(ours)
    elif not is_same_name and (identity := _local_identity(named)):
        is_another = bool(provenance.differences(identity, base.identity))
    else:
        text = f"{adapter} records nothing of its base but the name {named!r}, so {base.name} "
        text += "cannot be checked against it."
        logging.getLogger("erniekit").warning("%s", printable(text))
        return
    if is_another:
        raise ConfigError(
            f"{adapter} was tuned from {named}, and {base.name} is another model. Name that one in "
            "model_name_or_path. To use this one all the same, put it into "
            f"base_model_name_or_path in {config}."
        )


def _local_identity(name: str) -> Mapping[str, Any] | None:
    """Return the identity of a model in a folder or in a hub's cache. Downloads nothing."""
    on_hub = HubName.parse(name)
    folder = hub.get_hub_client(on_hub).cached() if on_hub else name
    if folder and os.path.isdir(folder):
        with contextlib.suppress(ConfigError):
            return ModelFiles(str(folder)).identity
    return None


def _model_name(name: HubName) -> str:
    model = re.sub(r"(-unsloth)?-bnb-\dbit$|^meta-", "", name.repository.rpartition("/")[2].lower())
    return re.sub("-paddle$", "-pt", model)  # ERNIE is published in both layouts.


def read_tuned_weights(folder: Path, base: ModelFiles) -> TunedWeights:
    """Open an adapter or a checkpoint. The base's weights are not checked: see `check_base`."""
    provenance.recorded_base(folder)  # A later format is refused before it is misread.
    runtime = Runtime(device="cpu")
    if is_checkpoint(folder):
        return read_checkpoint(folder, empty_model(base, runtime))
    if hub.is_paddle_lora(folder):
        folder = hub.adapter_folder(str(folder))  # Refuses one that lacks files.
        return PaddleAdapter(folder, base, empty_model(base, runtime)).tuned_weights()
    adapter = PeftAdapter(folder)
    files = with_score_head(base, adapter.score_head(base.config.score_head))
    files = with_embeddings(files, adapter.embedding_spec(EmbeddingSpec.from_config(files.config)))
    return adapter.tuned_weights(files, empty_model(files, runtime))


def tuned_model_files(base: ModelFiles, adapter: Path | None, vocab_size: int = 0) -> ModelFiles:
    """Return the base's files, with the vocabulary and head that `load_tuned` gives the model."""
    return resized_files(base, read_tuned_weights(adapter, base) if adapter else None, vocab_size)


def read_score_head(base: ModelFiles, adapter: Path | None) -> ScoreHeadConfig | None:
    """Return the score head that a model has with its adapter, or None for a language model."""
    if not adapter or hub.is_paddle_lora(adapter):
        return base.config.score_head
    provenance.recorded_base(adapter)  # A later format is refused before it is misread.
    if not is_checkpoint(adapter):
        return PeftAdapter(adapter).score_head(base.config.score_head)
    trainable = CheckpointState.read(adapter).trainable
    return TrainableSpec.from_state(trainable).score_head if trainable else None


def check_has_score_head(name: object, head: ScoreHeadConfig | None) -> ScoreHeadConfig:
    """Refuse a language model, where one that gives scores is needed."""
    if not head:
        raise ConfigError(
            f"{name} is a language model, and has no score head. With a new one its scores would "
            "mean nothing. Name a sequence classifier, or train one with stage: RM or CLS."
        )
    return head


def check_is_language_model(name: object, head: ScoreHeadConfig | None) -> None:
    """Refuse a model with a score head, where one that gives tokens is needed."""
    if head:
        raise ConfigError(
            f"{name} is {head.kind}: it has a score head in place of the LM head, and cannot write "
            f"text. Use it with `erniekit predict`, or with stage: {head.stage}."
        )


def load_tuned(
    base: ModelFiles,
    adapter: Path | None,
    runtime: Runtime,
    vocab_size: int = 0,
    groups: ModelGroups | None = None,
) -> Model:
    """Load a model with its adapter unmerged. A vocabulary below `vocab_size` grows as in a run."""
    model, loader = _model_with_adapter(base, adapter, runtime, vocab_size)
    if groups:
        loader.divide(groups)
    _load_base_weights(model, loader, runtime)
    return model


def _load_base_weights(model: Model, loader: WeightLoader, runtime: Runtime) -> None:
    # Matmuls in float32 are faster on float32 weights, where there is room for those.
    float32_bytes = 4 * sum(int(parameter.size) for parameter in model.parameters())
    is_tight = float32_bytes > host_memory_limit(runtime.dims.local_size) / 2
    keeps_bf16 = runtime.device == "cpu" and (is_tight or runtime.compute_dtype == "bfloat16")
    if keeps_bf16 or runtime.quantisation:
        for parameter in model.parameters():
            parameter.stop_gradient = True
    if keeps_bf16:
        loader.keep_frozen_in_bf16(runtime.compute_dtype)
    loader.quantise(runtime.quantisation)
    loader.fill_all()
    if model.head.weight.stop_gradient:
        model.ops.freeze_head(model.head.weight)


def load_merged(
    base: ModelFiles, adapter: Path | None, runtime: Runtime, vocab_size: int = 0
) -> Model:
    """Load a model, and merge its adapter into float32 weights, which is faster.

    In half precision the adapter stays unmerged, since rounding would lose it.
    """
    model, loader = _model_with_adapter(base, adapter, runtime, vocab_size)
    _load_for_inference(model, loader, runtime, merges=True)
    return model


def load_for_generation(
    base: ModelFiles, adapter: Path | None, runtime: Runtime, vocab_size: int, *, merges: bool
) -> Model:
    """Like `load_merged`, with weights in whatever form the back end generates fastest from."""
    model, loader = _model_with_adapter(base, adapter, runtime, vocab_size)
    is_plain_head = type(model.head) is Embedding and model.head_ops is model.ops
    if model.ops.reads_bf16_in_place and is_plain_head:
        loader.keep_in_bf16([model.head.weight])
    _load_for_inference(model, loader, runtime, merges=merges)
    for weight in model.projections():
        if weight.ndim == 2 and not get_quantized(weight) and (packed := model.ops.prepack(weight)):
            set_quantized(weight, packed)
            weight._clear_data()
    return model


def _load_for_inference(
    model: Model, loader: WeightLoader, runtime: Runtime, *, merges: bool
) -> None:
    merges = merges and runtime.compute_dtype == "float32"
    to_merge = list(get_adapters(model).values()) if merges else []
    if model.ops.reads_bf16_in_place:  # Decoding is bound by the bytes that it reads.
        changed = {layer.weight.name for layer in to_merge}
        loader.keep_in_bf16(w for w in model.projections() if w.name not in changed)
    _load_base_weights(model, loader, runtime)
    for layer in to_merge:
        if layer.weight.dtype == paddle.float32 and not get_quantized(layer.weight):
            merge(layer)


def load_frozen(
    base: ModelFiles,
    adapter: Path | None,
    runtime: Runtime,
    vocab_size: int = 0,
    groups: ModelGroups | None = None,
) -> Model:
    """Load a model that a run only reads, such as a teacher. Only `groups` divide it."""
    model = load_tuned(base, adapter, runtime, vocab_size, groups)
    for parameter in model.parameters():
        parameter.stop_gradient = True
    return model


def merged_weights(base: ModelFiles, adapter: Path | None, runtime: Runtime) -> Arrays:
    """Yield the weights with the adapter merged in, holding one tensor of the base at a time.

    `runtime` must be in float32.
    """
    model, loader = _model_with_adapter(base, adapter, runtime, 0)
    layers, adapters = dict(model.named_sublayers()), get_adapters(model)
    added = (".lora_A", ".lora_B", ".rows")
    parameters = {path: p for path, p in model.named_parameters() if not path.endswith(added)}

    def merged(path: str) -> NDArray[Any]:
        loader.fill(parameters[path])
        layer = path.removesuffix(".weight")
        if layer in adapters:
            merge(adapters[layer])
        elif isinstance(layers.get(layer), TrainableTokens):
            layers[layer].write_rows()
        array = to_array(parameters[path])
        parameters[path]._clear_data()
        return array

    return ((path, merged(path)) for path in parameters)


def _model_with_adapter(
    base: ModelFiles, adapter: Path | None, runtime: Runtime, vocab_size: int
) -> tuple[Model, WeightLoader]:
    """Return a model with only the adapter's values, and the loader for the remaining weights."""
    saved = None
    if adapter:
        saved = read_tuned_weights(adapter, base)
        check_base(adapter, base)
    files = resized_files(base, saved, vocab_size)
    model = empty_model(files, runtime)
    loader = WeightLoader(files, model)
    if saved:
        saved.spec.apply(model)
        loader.skip(assign_tuned_weights(model, files, saved))
    return model, loader


def resized_files(base: ModelFiles, saved: TunedWeights | None, vocab_size: int) -> ModelFiles:
    """Give the base the head and the embeddings that the tuned weights and `vocab_size` need."""
    base = with_score_head(base, saved.spec.score_head if saved else None)
    size, is_tied = saved.spec.embeddings if saved else EmbeddingSpec.from_config(base.config)
    return with_embeddings(base, EmbeddingSpec(max(size, vocab_size), is_tied))
