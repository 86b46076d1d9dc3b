"""The decoder. Its layers are named as in `transformers`, so weights map one to one."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor, nn
from paddle.distributed.fleet.utils import recompute

from erniekit.data.batches.forest import IGNORE
from erniekit.models.shape import Architecture
from erniekit.ops import attention
from erniekit.ops.cpu import kernels
from erniekit.ops.cpu.head import label_log_probabilities


class Context(NamedTuple):
    """What all layers need to know about the positions."""

    #: cos, sin and swap, as `kernels.rotate` takes them.
    query_rotation: tuple[Tensor, Tensor, Tensor]
    key_rotation: tuple[Tensor, Tensor, Tensor]
    attend: attention.Attention


class RMSNorm(nn.Layer):
    def __init__(self, width: int, epsilon: float) -> None:
        super().__init__()
        self.weight = self.create_parameter([width], _unset())
        self._epsilon = epsilon

    def forward(self, hidden: Tensor) -> Tensor:
        return kernels.rms_norm(hidden, self.weight, self._epsilon)


class SelfAttention(nn.Layer):
    def __init__(self, shape: Architecture, number: int) -> None:
        super().__init__()
        self._shape, self._number = shape, number
        query_width, key_width = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
        self.q_proj = _linear(shape.hidden_size, query_width, shape.qkv_bias)
        self.k_proj = _linear(shape.hidden_size, key_width, shape.qkv_bias)
        self.v_proj = _linear(shape.hidden_size, key_width, shape.qkv_bias)
        self.o_proj = _linear(query_width, shape.hidden_size, shape.output_bias)
        if shape.normalises_heads:
            self.q_norm = RMSNorm(shape.head_dim, shape.norm_epsilon)
            self.k_norm = RMSNorm(shape.head_dim, shape.norm_epsilon)

    def forward(self, hidden: Tensor, context: Context) -> Tensor:
        query, key, value = (
            projection(hidden).reshape([-1, self._shape.head_dim])
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        if self._shape.normalises_heads:
            query, key = self.q_norm(query), self.k_norm(key)
        query = kernels.rotate(query, *context.query_rotation)
        key = kernels.rotate(key, *context.key_rotation)
        attended = context.attend(self._number, query, key, value)
        return self.o_proj(attended.reshape([hidden.shape[0], -1]))


class MLP(nn.Layer):
    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        self.gate_proj = _linear(shape.hidden_size, shape.intermediate_size, shape.mlp_bias)
        self.up_proj = _linear(shape.hidden_size, shape.intermediate_size, shape.mlp_bias)
        self.down_proj = _linear(shape.intermediate_size, shape.hidden_size, shape.mlp_bias)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.down_proj(kernels.swiglu(self.gate_proj(hidden), self.up_proj(hidden)))


class DecoderLayer(nn.Layer):
    def __init__(self, shape: Architecture, number: int) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(shape.hidden_size, shape.norm_epsilon)
        self.self_attn = SelfAttention(shape, number)
        self.post_attention_layernorm = RMSNorm(shape.hidden_size, shape.norm_epsilon)
        self.mlp = MLP(shape)

    def forward(self, hidden: Tensor, context: Context, wanted: Tensor | None) -> Tensor:
        hidden = hidden + self.self_attn(self.input_layernorm(hidden), context)
        if wanted is not None:
            hidden = paddle.gather(hidden, wanted)
        return hidden + self.mlp(self.post_attention_layernorm(hidden))


class Decoder(nn.Layer):
    def __init__(self, shape: Architecture) -> None:
        """Build the layers. `weights.load_decoder` gives them their values."""
        super().__init__()
        self.config = shape
        #: PaddleNLP's Trainer sets this for `recompute`.
        self.enable_recompute = False
        self.model = nn.Layer()
        self.model.embed_tokens = _table(shape)
        self.model.layers = nn.LayerList([DecoderLayer(shape, n) for n in range(shape.layers)])
        self.model.norm = RMSNorm(shape.hidden_size, shape.norm_epsilon)
        if not shape.tied:
            self.lm_head = _table(shape)

    @property
    def head_weight(self) -> Tensor:
        return (self.model.embed_tokens if self.config.tied else self.lm_head).weight

    @property
    def attention_path(self) -> str:
        dtype = self.head_weight.dtype
        if paddle.amp.is_autocast_enabled():
            dtype = getattr(paddle, paddle.amp.get_autocast_dtype())
        return attention.attention_path(self.head_weight.place, dtype, self.config.head_dim)

    def forward(self, forest: Any) -> Tensor:
        """The log-probability of each label in a reader's batch, in row-major order."""
        batch = forest
        if not isinstance(forest, Mapping):
            arrays = forest._asdict() | {"attn_mask_startend_row_indices": forest.visible_until}
            batch = {key: paddle.to_tensor(array) for key, array in arrays.items()}
        labels = batch["labels"].numpy()
        trained = labels != IGNORE
        # Nothing after a pack's last label can matter, so its padding is not computed.
        needed = np.logical_or.accumulate(trained[:, ::-1], axis=1)[:, ::-1]
        if not needed.any():
            # Other ranks wait for this one's gradients, so touch each weight all the same.
            needed[0, 0] = trained[0, 0] = True
            hidden = self._forest(batch, needed, trained)
            return label_log_probabilities(hidden, self.head_weight, paddle.zeros([1], "int64")) * 0
        hidden = self._forest(batch, needed, trained)
        return label_log_probabilities(hidden, self.head_weight, paddle.to_tensor(labels[trained]))

    def logits(self, batch: Mapping[str, Tensor]) -> Tensor:
        """[packs, length, vocabulary], for every position."""
        everything = np.ones(batch["input_ids"].shape, bool)
        hidden = self._forest(batch, everything, everything)
        return paddle.matmul(hidden, self.head_weight, transpose_y=True).reshape(
            [*everything.shape, -1]
        )

    def hidden_states(
        self, ids: NDArray[Any], depths: NDArray[Any], attend: attention.Attention, wanted: Any
    ) -> Tensor:
        """The final states of the positions `wanted`, for a flat run of tokens."""
        context = Context(*self._rotations(depths), attend)
        hidden = self.model.embed_tokens(paddle.to_tensor(ids))
        for number, layer in enumerate(self.model.layers, 1):
            # No later layer looks at the last one's other positions.
            kept = paddle.to_tensor(wanted) if number == self.config.layers else None
            if self.enable_recompute and self.training:
                # Re-entrant recompute gives LoRA no gradient, and breaks a tied head on two ranks.
                hidden = recompute(layer, hidden, context, kept, use_reentrant=False)
            else:
                hidden = layer(hidden, context, kept)
        return self.model.norm(hidden)

    def _forest(
        self, batch: Mapping[str, Tensor], needed: NDArray[Any], wanted: NDArray[Any]
    ) -> Tensor:
        """Run the needed leading positions of all packs as one forest."""
        sizes = needed.sum(axis=1, keepdims=True)
        until = batch["attn_mask_startend_row_indices"].numpy().reshape(needed.shape)
        until = (np.minimum(until, sizes) + np.cumsum(sizes, axis=0) - sizes)[needed]
        path = self.attention_path
        attend: attention.Attention
        if path == "blocks":
            attend = attention.BlockAttention(self.config, until)
        elif path == "flashmask":
            attend = attention.FlashMaskAttention(self.config, until)
        else:
            attend = attention.DenseAttention(self.config, until, sizes[sizes > 0].tolist())
        ids, depths = (batch[key].numpy()[needed] for key in ("input_ids", "position_ids"))
        return self.hidden_states(ids, depths, attend, np.flatnonzero(wanted[needed]))

    def _rotations(self, depths: NDArray[Any]) -> tuple[Any, Any]:
        shape = self.config
        first, second = shape.rope_pairs()
        angles = np.empty((len(depths), shape.head_dim), np.float32)
        angles[:, first] = angles[:, second] = np.outer(
            depths.astype(np.float32), shape.rope_frequencies()
        )
        swap = np.zeros((shape.head_dim, shape.head_dim), np.float32)
        swap[second, first], swap[first, second] = -1, 1
        tables = [paddle.to_tensor(table) for table in (np.cos(angles), np.sin(angles))]

        def rotation(heads: int, scale: float) -> tuple[Tensor, ...]:
            rows = paddle.to_tensor(np.repeat(np.arange(len(depths)), heads))
            return *(paddle.gather(t * scale, rows) for t in tables), paddle.to_tensor(swap)

        # Attention's own scale rides on the queries' rotation, which saves a pass over them.
        return rotation(shape.heads, shape.head_dim**-0.5), rotation(shape.kv_heads, 1)


def _unset() -> Any:
    return paddle.ParamAttr(initializer=nn.initializer.Constant(0))


def _linear(inputs: int, outputs: int, bias: bool) -> nn.Linear:
    return nn.Linear(inputs, outputs, _unset(), None if bias else False)


def _table(shape: Architecture) -> nn.Embedding:
    return nn.Embedding(shape.vocab_size, shape.hidden_size, weight_attr=_unset())
