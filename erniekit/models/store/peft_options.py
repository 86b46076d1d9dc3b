"""An adapter_config.json. An option is refused unless it is known to be read, or to do nothing."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import regex
from pydantic import BaseModel, ConfigDict, PositiveInt, ValidationError

from erniekit.errors import ConfigError
from erniekit.files import read_json
from erniekit.hub import ADAPTER_CONFIG
from erniekit.messages import excerpt, some_of
from erniekit.models.lora import LoRA

#: These only choose layers or first values, and the tensors show the outcome.
_WITHOUT_EFFECT = frozenset(
    (
        *("task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision"),
        *("inference_mode", "lora_dropout", "bias", "target_modules", "exclude_modules"),
        *("layers_to_transform", "layers_pattern", "megatron_core", "qalora_group_size"),
        *("eva_config", "runtime_config"),
    )
)
#: The other values of `init_lora_weights` change the base, which the adapter's files do not hold.
_IMPLEMENTED = {
    "peft_type": ("LORA",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal", "nora"),
}
_PATTERN_SECONDS = 1


class PeftOptions(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    r: PositiveInt = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, PositiveInt] = {}
    alpha_pattern: dict[str, float] = {}
    target_parameters: list[str] = []
    modules_to_save: list[str] = []
    trainable_token_indices: list[int] | dict[str, list[int]] = []
    ensure_weight_tying: bool = False

    @classmethod
    def read(cls, folder: Path) -> "PeftOptions":
        file = folder / ADAPTER_CONFIG
        given = {key: value for key, value in read_json(file).items() if value is not None}
        if lacking := list(cls._not_implemented(given)):
            raise ConfigError(
                f"{folder} uses {some_of(lacking)}, which is not implemented. Merge it with peft's "
                "merge_and_unload, and name the model that this saves."
            )
        try:
            return cls(**given)
        except ValidationError as error:
            key = error.errors()[0]["loc"][0]
            raise ConfigError(
                f"{file}: {key} is {excerpt(given[key])}. Restore the file."
            ) from None

    @classmethod
    def _not_implemented(cls, given: dict[Any, Any]) -> Iterator[str]:
        for key, values in _IMPLEMENTED.items():
            if given.get(key) and given[key] not in values:
                yield f"{key}: {excerpt(given[key])}"
                return  # Another method's own options would only distract.
        known = {*_WITHOUT_EFFECT, *_IMPLEMENTED, *cls.model_fields}
        yield from (key for key, value in given.items() if value and key not in known)

    def lora_of(self, path: str) -> LoRA:
        return LoRA(
            rank=_by_pattern(self.rank_pattern, path, self.r),
            alpha=_by_pattern(self.alpha_pattern, path, self.lora_alpha),
            rank_stabilised=self.use_rslora,
        )

    @property
    def tokens(self) -> dict[str, list[int]]:
        """By the end of a table's path. A bare list is for the embeddings."""
        given = self.trainable_token_indices
        return given if isinstance(given, dict) else {"embed_tokens": given}

    def tokens_of(self, table: str) -> list[int]:
        return next((ids for name, ids in self.tokens.items() if table.endswith(name)), [])


def _by_pattern(patterns: dict[str, Any], path: str, otherwise: Any) -> Any:
    """The first that matches the path's end wins."""
    for pattern, value in patterns.items():
        try:
            if regex.match(rf"(.*\.)?({pattern})$", path, timeout=_PATTERN_SECONDS):
                return value
        except (regex.error, TimeoutError):
            raise ConfigError(
                f"The adapter's pattern {excerpt(pattern)} cannot be matched. Mend "
                f"{ADAPTER_CONFIG}."
            ) from None
    return otherwise
