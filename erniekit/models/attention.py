"""Attention as a token mixer: grouped-query attention with its options, and latent attention."""

import dataclasses
from collections.abc import Hashable, Mapping
from typing import Any, Literal

import paddle
from paddle import Tensor, nn

from erniekit.data.batching.forest import FlatBatch
from erniekit.models.config import MixerConfig, ModelConfig, PartMemory, StepSizes, stored_as
from erniekit.models.layers import (
    ForwardContext,
    Linear,
    RMSNorm,
    WithProjections,
    build_norm,
    scale,
    unset,
)
from erniekit.models.placement import (
    BY_INPUT,
    BY_OUTPUT,
    BY_ROW,
    PARTIAL_GRADIENT,
    ParallelLayer,
    Placement,
    placed,
)
from erniekit.models.rope import Rope
from erniekit.ops.attention import Attention, AttentionLayout, AttentionShape
from erniekit.ops.collectives import RankGroup
from erniekit.ops.fused import suits_flashmask
from erniekit.ops.kv_attention import KVTables
from erniekit.ops.reference import Ops

#: In latent attention, whatever the model's other norms have.
_LATENT_NORM_EPSILON = 1e-6


@dataclasses.dataclass(frozen=True, kw_only=True)
class AttentionConfig(MixerConfig):
    """One layer's grouped-query attention."""

    num_heads: int = stored_as("num_attention_heads")
    num_kv_heads: int = stored_as("num_key_value_heads")
    head_dim: int = stored_as("head_dim")
    #: A query sees this many keys, with its own. None for full attention.
    window: int | None = stored_as("window", None)
    qkv_bias: bool = stored_as("qkv_bias", False)
    o_proj_bias: bool = stored_as("output_bias", False)
    #: Whether queries and keys go through an RMSNorm, and whether that is over one head or all.
    qk_norm: bool = stored_as("normalises_heads", False)
    qk_norm_over: Literal["head", "all heads"] = stored_as("qk_norm_over", "head")
    #: The factor on the scores, besides 1/sqrt(head_dim).
    score_multiplier: float = stored_as("score_factor", 1.0)
    #: Whether one `qkv_proj` gives all three, as in Phi.
    fuses_qkv: bool = stored_as("fuses_qkv", False)
    #: Whether `q_proj` also gives each head a gate, whose sigmoid multiplies that head's result.
    gates_output: bool = stored_as("gates_output", False)
    #: Whether each head has a learned logit in its softmax, which has no value (attention sinks).
    has_sinks: bool = stored_as("has_sinks", False)

    def __post_init__(self) -> None:
        if self.num_heads % self.num_kv_heads:
            raise ValueError(
                f"its {self.num_heads} heads cannot share {self.num_kv_heads} KV heads"
            )
        if self.window is not None and not (isinstance(self.window, int) and self.window > 0):
            raise ValueError(f"its sliding window is {self.window!r}")

    @classmethod
    def from_hf(cls, hf_config: Mapping[str, Any], **fields: Any) -> Any:
        """Read the standard keys of config.json. `fields` are those that depend on the family."""
        heads = hf_config["num_attention_heads"]
        head_dim = fields.get("head_dim") or head_dim_of(hf_config)
        standard = {
            "num_heads": heads,
            "num_kv_heads": hf_config.get("num_key_value_heads", heads),
            "head_dim": head_dim,
        }
        if "rope" not in fields:
            standard["rope"] = Rope.from_hf(hf_config, head_dim)
        return cls(**standard | fields)

    @property
    def shape(self) -> AttentionShape:
        sizes = self.num_heads, self.num_kv_heads, self.head_dim
        return AttentionShape(*sizes, self.window, self.has_sinks)

    @property
    def layout_key(self) -> Hashable:
        return self.shape

    def build(self, model: ModelConfig, ops: Ops, number: int) -> nn.Layer:
        return SelfAttention(self, model, ops, number)

    @property
    def kv_placement(self) -> Placement:
        return Placement(axis=1, kv_heads=self.num_kv_heads)

    def divided(self, ranks: int) -> "AttentionConfig":
        """With fewer KV heads than ranks, several ranks use the same one."""
        repeats_kv = ranks % self.num_kv_heads == 0 and not self.fuses_qkv
        if self.num_heads % ranks or (self.num_kv_heads % ranks and not repeats_kv):
            raise ValueError(f"{self.num_heads} attention heads and {self.num_kv_heads} KV heads")
        kv_heads = max(1, self.num_kv_heads // ranks)
        return dataclasses.replace(self, num_heads=self.num_heads // ranks, num_kv_heads=kv_heads)

    def own_kv_heads(self, heads: Tensor, group: RankGroup) -> Tensor:
        """Of [positions, KV heads, dim] that every rank has, keep the one that this rank needs."""
        if self.num_kv_heads >= group.size:
            return heads
        head = group.rank * self.num_kv_heads // group.size
        return paddle.slice(heads, [1], [head], [head + 1]).contiguous()

    def prepare(self, ops: Ops, flat: FlatBatch) -> Attention:
        return ops.attention(AttentionLayout(flat.visible_until, flat.sizes, self.shape))

    def new_cache(self) -> KVTables:
        return KVTables(self.shape)

    def memory(self, model: ModelConfig, step: StepSizes) -> PartMemory:
        queries, keys = self.num_heads * self.head_dim, self.num_kv_heads * self.head_dim
        values = (queries + keys) * self.qk_norm + 2 * queries * self.gates_output
        values += queries + 2 * keys
        saved = step.positions * (queries * step.operand_bytes + values * step.value_bytes)
        if step.has_flashmask and suits_flashmask(self.shape):
            return PartMemory(saved)
        if step.on_cpu and not self.has_sinks:
            # The arrays that all layers use, and three score tables for each of two threads.
            shared = step.positions * (3 * queries + 6 * keys)
            scores = 6 * step.block_pairs * self.num_heads / self.num_kv_heads
            return PartMemory(saved, temporary=4 * (shared + scores))
        scores = step.dense_pairs * self.num_heads
        return PartMemory(
            saved,
            temporary=12 * scores + 4 * step.dense_pairs,
            saved_scores=scores * (4 if step.value_bytes == 4 else 6),
        )


def head_dim_of(hf_config: Mapping[str, Any]) -> int:
    return hf_config.get("head_dim", hf_config["hidden_size"] // hf_config["num_attention_heads"])


class SelfAttention(WithProjections):
    """Grouped-query attention, with the options of `AttentionConfig`."""

    def __init__(self, config: AttentionConfig, model: ModelConfig, ops: Ops, number: int) -> None:
        super().__init__()
        self._config, self._number = config, number
        hidden = model.hidden_size
        queries, keys = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim
        self._widths = [2 * queries if config.gates_output else queries, keys, keys]
        bias, of_kv = config.qkv_bias, config.kv_placement
        if config.fuses_qkv:
            by_parts = Placement(axis=1, sections=tuple(self._widths))
            self.qkv_proj = Linear(hidden, sum(self._widths), bias, ops, by_parts)
        else:
            self.q_proj = Linear(hidden, self._widths[0], bias, ops, BY_OUTPUT)
            self.k_proj = Linear(hidden, keys, bias, ops, of_kv)
            self.v_proj = Linear(hidden, keys, bias, ops, of_kv)
            self.projection_names = "q_proj", "k_proj", "v_proj"
        self.o_proj = Linear(queries, hidden, config.o_proj_bias, ops, BY_INPUT)
        if config.qk_norm and config.qk_norm_over == "all heads":
            self.q_norm = build_norm(model, ops, queries).with_placement(BY_ROW)
            self.k_norm = build_norm(model, ops, keys).with_placement(of_kv.along(0))
        elif config.qk_norm:
            self.q_norm = build_norm(model, ops, config.head_dim).with_placement(PARTIAL_GRADIENT)
            self.k_norm = build_norm(model, ops, config.head_dim).with_placement(PARTIAL_GRADIENT)
        if config.has_sinks:
            self.sinks = placed(self.create_parameter([config.num_heads], unset()), BY_ROW)

    def forward(self, hidden: Tensor, context: ForwardContext) -> Tensor:
        config, length, group = self._config, hidden.shape[0], self.groups.tensor
        hidden = group.copy(hidden)
        if config.fuses_qkv:
            widths = [width // group.size for width in self._widths]
            query, key, value = self.qkv_proj(hidden).split(widths, 1)
        else:
            query, key, value = self.project(hidden)
        if config.qk_norm and config.qk_norm_over == "all heads":
            query, key = self.q_norm(query), self.k_norm(key)
        query = query.reshape([length, config.num_heads // group.size, -1])
        key, value = (
            config.own_kv_heads(part.reshape([length, -1, config.head_dim]), group)
            for part in (key, value)
        )
        if config.gates_output:
            query, gate = query.split([config.head_dim] * 2, 2)
        if config.qk_norm and config.qk_norm_over == "head":
            query, key = self.q_norm(query), self.k_norm(key)
        # The keys are scaled, since they are smaller than the queries.
        key = scale(key, config.score_multiplier)
        query, key = context.rotate(config.rope, query, key)
        sinks = [self.sinks] if config.has_sinks else []
        attended = context.mix(self._number, query, key, value, *sinks)
        if config.gates_output:
            attended = attended * nn.functional.sigmoid(gate)
        return group.reduce(self.o_proj(attended.reshape([length, -1])))


@dataclasses.dataclass(frozen=True, kw_only=True)
class LatentAttentionConfig(AttentionConfig):
    """Multi-head latent attention (MLA), whose keys and values come from one narrow projection.

    They are expanded for every head, in the KV cache too. RoPE turns a head's last channels, whose
    key all heads share. `head_dim` is that of queries and keys.
    """

    #: None if the queries come from the hidden state directly.
    q_lora_rank: int | None = stored_as("q_lora_rank")
    kv_lora_rank: int = stored_as("kv_lora_rank")
    value_dim: int = stored_as("value_dim")

    @property
    def shape(self) -> AttentionShape:
        """The kernels take one width for all three, so the narrower ones are padded."""
        return super().shape._replace(head_dim=max(self.head_dim, self.value_dim))

    def build(self, model: ModelConfig, ops: Ops, number: int) -> nn.Layer:
        return LatentAttention(self, model, ops, number)

    def memory(self, model: ModelConfig, step: StepSizes) -> PartMemory:
        memory = super().memory(model, step)
        latents = 2 * ((self.q_lora_rank or 0) + self.kv_lora_rank)
        return memory._replace(saved=memory.saved + step.positions * latents * step.value_bytes)


class LatentAttention(ParallelLayer):
    """The attention of DeepSeek-V3 and GLM-4.7-Flash."""

    def __init__(
        self, config: LatentAttentionConfig, model: ModelConfig, ops: Ops, number: int
    ) -> None:
        super().__init__()
        assert config.rope
        self._config, self._number = config, number
        self._rotated, self._plain = config.rope.dim, config.head_dim - config.rope.dim
        hidden, heads, latent = model.hidden_size, config.num_heads, config.kv_lora_rank
        queries, bias, rank = heads * config.head_dim, config.qkv_bias, config.q_lora_rank

        def norm(width: int) -> RMSNorm:
            return RMSNorm(width, _LATENT_NORM_EPSILON, ops).with_placement(PARTIAL_GRADIENT)

        if rank is None:
            self.q_proj = Linear(hidden, queries, False, ops, BY_OUTPUT)
        else:
            self.q_a_proj = Linear(hidden, rank, bias, ops, PARTIAL_GRADIENT)
            self.q_a_layernorm = norm(rank)
            self.q_b_proj = Linear(rank, queries, False, ops, BY_OUTPUT)
        self.kv_a_proj_with_mqa = Linear(
            hidden, latent + self._rotated, bias, ops, PARTIAL_GRADIENT
        )
        self.kv_a_layernorm = norm(latent)
        expanded = heads * (self._plain + config.value_dim)
        self.kv_b_proj = Linear(latent, expanded, False, ops, BY_OUTPUT)
        self.o_proj = Linear(heads * config.value_dim, hidden, config.o_proj_bias, ops, BY_INPUT)

    def forward(self, hidden: Tensor, context: ForwardContext) -> Tensor:
        config, length, group = self._config, hidden.shape[0], self.groups.tensor
        hidden, heads = group.copy(hidden), config.num_heads // group.size
        if config.q_lora_rank is None:
            query = self.q_proj(hidden)
        else:
            query = self.q_b_proj(self.q_a_layernorm(self.q_a_proj(hidden)))
        by_head = [length, heads, -1]
        query, rotated_query = query.reshape(by_head).split([self._plain, self._rotated], 2)
        latent, shared_key = self.kv_a_proj_with_mqa(hidden).split(
            [config.kv_lora_rank, self._rotated], 1
        )
        expanded = self.kv_b_proj(self.kv_a_layernorm(latent)).reshape(by_head)
        key, value = expanded.split([self._plain, config.value_dim], 2)
        rotated_query, shared_key = context.rotate(
            config.rope, rotated_query, shared_key.reshape([length, 1, -1])
        )
        query = paddle.concat([query, rotated_query], 2)
        key = paddle.concat([key, paddle.concat([shared_key] * heads, 1)], 2)
        width = config.shape.head_dim
        # The kernels divide the scores by the root of the padded width.
        key = scale(key, config.score_multiplier * (width / config.head_dim) ** 0.5)
        attended = context.mix(
            self._number, *(_padded(part, width) for part in (query, key, value))
        )
        if config.value_dim < width:
            attended, _ = attended.split([config.value_dim, width - config.value_dim], 2)
        return group.reduce(self.o_proj(attended.reshape([length, -1])))


def _padded(heads: Tensor, width: int) -> Tensor:
    *rows, dim = heads.shape
    if dim == width:
        return heads
    return paddle.concat([heads, paddle.zeros([*rows, width - dim], heads.dtype)], 2)
