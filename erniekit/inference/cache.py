"""Attention for generation: new positions see all before them, whose keys and values are kept."""

from collections.abc import Mapping
from typing import Any

import paddle
from paddle import Tensor

from erniekit.ops.attention import Attend, attend_by_group, by_head, mask_of


class CachedAttention:
    arrays: Mapping[str, Any] = {}

    def __init__(self) -> None:
        self._cache: dict[int, tuple[Tensor, Tensor]] = {}

    def on_device(self, tensors: Mapping[str, Tensor]) -> Attend:
        masks: list[Tensor] = []  # The first layer makes the one that all use.

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            key, value = by_head(key), by_head(value)
            if layer in self._cache:
                key, value = (
                    paddle.concat(pair, 1) for pair in zip(self._cache[layer], (key, value))
                )
            self._cache[layer] = key, value
            if not masks:
                new, total = query.shape[0], key.shape[1]
                places = paddle.arange(total)
                masks.append(mask_of(places[-new:], places, paddle.full_like(places, total)))
            return attend_by_group(query, key, value, masks[0])

        return attend
