"""What `peft` calls our parameters, and how it lays a stack's matrices out."""

import itertools
from collections.abc import Collection
from typing import Any

from numpy.typing import NDArray

PREFIX = "base_model.model."
ROWS = "token_adapter.trainable_tokens_delta"


def is_stack(path: str) -> bool:
    return ".experts." in path


def matrix_keys(adapted: Collection[str]) -> dict[str, str]:
    """By our paths. `peft` wraps the experts once for each adapted stack, the first innermost."""
    modules = {path: path for path in adapted}
    stacks = filter(is_stack, adapted)
    for experts, own in itertools.groupby(stacks, lambda path: path.rpartition(".")[0]):
        for depth, path in enumerate(reversed(list(own))):
            modules[path] = experts + ".base_layer" * depth
    return {
        f"{path}.{matrix}": f"{module}.{matrix}.weight"
        for path, module in modules.items()
        for matrix in ("lora_A", "lora_B")
    }


def whole_key(path: str) -> str:
    """To `transformers`, a stack is a parameter of the experts, and no layer."""
    return path.removesuffix(".weight") if is_stack(path) else path


def as_pefts(path: str, matrix: NDArray[Any]) -> NDArray[Any]:
    """Of a stack, A is [experts x rank, in] there, and B is [out, rank x experts]."""
    if matrix.ndim == 2:
        return matrix.T
    if path.endswith("lora_A"):
        return matrix.reshape(-1, matrix.shape[2])
    return matrix.transpose(1, 2, 0).reshape(matrix.shape[1], -1)


def as_ours(path: str, matrix: NDArray[Any], experts: int) -> NDArray[Any]:
    if not is_stack(path):
        return matrix.T
    if path.endswith("lora_A"):
        return matrix.reshape(experts, -1, matrix.shape[1])
    return matrix.reshape(matrix.shape[0], -1, experts).transpose(2, 0, 1)
