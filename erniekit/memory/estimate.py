"""The peak memory of one rank, by counting what each part of a step holds."""

import math
from dataclasses import dataclass
from functools import cached_property

from erniekit.memory import mixtures
from erniekit.memory.census import Census
from erniekit.memory.towers import tower_values
from erniekit.memory.workload import Load, Workload
from erniekit.models.lora import LoRA
from erniekit.models.mixture.shape import MixtureShape
from erniekit.models.vision.shape import VisionShape
from erniekit.ops.card import CardOps
from erniekit.ops.cpu.head import KEPT_CHUNKS
from erniekit.ops.quantised import PACKINGS
from erniekit.ops.reference import Ops
from erniekit.runtime import STAGE_2_BUCKET, Runtime

#: What a process takes before any tensor, and the share of a step's passing tensors that its
#: allocator loses between them. The CPU's are measured. A CUDA context and XPU's workspace are not.
_OVERHEADS = {"cpu": (480 << 20, 0.15), "gpu": (1 << 30, 0.1), "xpu": (3 << 30, 0.1)}
_PARALLEL_BUCKET_BYTES = 25 << 20
#: For each value of a quantised matrix: its float32 before and after its scale.
_BYTES_TO_EXPAND = 8


@dataclass(frozen=True, kw_only=True)
class Setup:
    """The settings that memory depends on."""

    runtime: Runtime
    lora: LoRA | None
    #: Whether the run goes on from an adapter, whose rank no setting changes.
    keeps_rank: bool
    ranks: int
    nodes: int
    batch_size: int
    packs_per_step: int
    #: Whether `samples_per_step` sizes a step, which then keeps its size under any layout.
    is_in_samples: bool
    max_seq_len: int


@dataclass(frozen=True)
class Estimator:
    census: Census
    workload: Workload
    #: Whether the card has FlashMask for this model in half precision.
    has_flashmask: bool

    def parts(self, setup: Setup) -> dict[str, int]:
        """In bytes, at the moment of the peak, so they add up to it."""
        loads = self.workload.batches(setup.batch_size, setup.max_seq_len)
        moments = [m for load in loads for m in _Step(self, setup, load).moments()]
        return {k: round(v) for k, v in max(moments, key=lambda m: sum(m.values())).items()}

    def peak(self, setup: Setup) -> int:
        return sum(self.parts(setup).values())


class _Step:
    def __init__(self, estimator: Estimator, setup: Setup, load: Load) -> None:
        self._census, self._shape = estimator.census, estimator.census.shape
        self._setup, self._load = setup, load
        self._runtime = runtime = setup.runtime
        self._on_cpu = runtime.device == "cpu"
        self._weight, self._operand = (
            4 if dtype == "float32" else 2
            for dtype in (runtime.weight_dtype, runtime.compute_dtype)
        )
        self._value = 4 if self._on_cpu else self._operand
        self._gradient = 4 if runtime.master_grad else self._weight
        self._stage, self._shards = runtime.stage(setup.ranks), runtime.sharding_group(setup.ranks)
        self._flashes = (
            estimator.has_flashmask
            and self._value == 2
            and "attention" not in runtime.reference_ops
        )

    def moments(self) -> list[dict[str, float]]:
        """The backward pass begins with all activations, and ends with all gradients."""
        setup, gradients = self._setup, self._gradients()
        accumulates = setup.packs_per_step > setup.batch_size * setup.ranks
        at_the_head = {
            "gradients": gradients * accumulates + self._buckets(),
            "activations": self._activations(),
            "attention": self._attention(),
            "head": self._head(),
            **self._pictures(),
            **self._experts(),
        }
        # A tied table's second gradient is added to its first.
        at_the_end = dict.fromkeys(at_the_head, 0.0) | {
            "gradients": gradients + self._buckets(),
            "activations": self._layer_activations(),
            "head": self._census.head * self._gradient * self._trains_head,
            **self._experts(),
        }
        lasting = {"weights": self._weights(), "optimizer": self._optimizer()}
        process, lost = _OVERHEADS.get(self._runtime.kind, (0, 0.1))
        return [
            {**lasting, **passing, "overhead": process + lost * sum(passing.values())}
            for passing in (at_the_head, at_the_end)
        ]

    @cached_property
    def _trained(self) -> int:
        lora, census = self._setup.lora, self._census
        return census.adapter_widths * lora.rank + census.saved if lora else census.unfrozen

    @property
    def _trains_head(self) -> bool:
        return self._census.trains_head[bool(self._setup.lora)]

    @property
    def _largest_trained(self) -> int:
        lora, census = self._setup.lora, self._census
        if lora:
            return max(census.widest_adapter * lora.rank, census.largest_saved)
        return census.largest_weight

    @cached_property
    def _owned(self) -> float:
        """By the fullest rank. Stages 1 and 2 give each weight to one rank, whole."""
        return max(self._trained / self._shards, self._largest_trained * (self._stage in (1, 2)))

    def _weights(self) -> float:
        census = self._census
        count: float = census.weights + (self._trained - census.saved if self._setup.lora else 0)
        if self._stage == 3:
            count = count / self._shards + census.head + census.layer
        narrow, packed = census.narrow[bool(self._setup.lora)], 0.0
        if kind := self._runtime.quantisation:
            count, narrow = count - census.packed, census.narrow_unpacked
            packed = census.packed * PACKINGS[kind].bytes_per_value
            packed += census.largest_packed * _BYTES_TO_EXPAND
        return count * self._weight + packed - 2 * narrow * self._on_cpu

    def _optimizer(self) -> float:
        count = self._owned
        if self._runtime.offload:
            count = min(count, self._largest_trained)
        return count * (8 if self._weight == 4 else 12)

    def _gradients(self) -> float:
        return (self._owned if self._stage >= 2 else self._trained) * self._gradient

    def _buckets(self) -> float:
        """What Paddle copies gradients into, to send them."""
        whole = self._trained * self._gradient
        if self._stage == 3 and not self._setup.lora:  # A block's are whole until they are sent.
            return (self._census.head + self._census.layer) * self._gradient
        if self._stage == 2:
            return min(whole, STAGE_2_BUCKET * self._gradient) * (1 - 1 / self._shards)
        is_parallel = self._setup.ranks > 1 and not (self._stage or self._runtime.master_grad)
        return (whole + min(whole, _PARALLEL_BUCKET_BYTES)) * is_parallel

    def _activations(self) -> float:
        layers, layer = self._shape.num_hidden_layers, self._layer_activations()
        if self._runtime.recompute:
            inputs = self._load.positions * self._shape.hidden_size * self._weight
            return layers * inputs + 2 * layer
        return (layers + 0.5) * layer

    def _layer_activations(self) -> float:
        shape, census, lora = self._shape, self._census, self._setup.lora
        hidden, layers = shape.hidden_size, shape.num_hidden_layers
        queries = shape.num_attention_heads * shape.head_dim
        keys = shape.num_key_value_heads * shape.head_dim
        # What the backward pass needs of each position: the inputs of norms, products and SwiGLU.
        operands = 2 * queries + 2 * keys
        # In float32, the CPU makes a norm's result again.
        operands += 0 if self._on_cpu and self._operand == 4 else 2 * hidden
        width = 2 * hidden + operands * self._operand / self._value + self._feed_forward_width()
        width += (queries + keys) * shape.normalises_heads
        if lora:
            width += census.adapters / layers * lora.rank
            width += census.adapter_inputs / layers * 1.5 * bool(lora.dropout)
        # Autocast's, of the weights. Experts keep none.
        copies = census.dense_layer * (self._weight != self._value)
        return (self._load.positions * width + copies) * self._value

    def _feed_forward_width(self) -> float:
        """The mean over the layers."""
        shape, kept = self._shape, 2 if self._on_cpu else 3
        if not isinstance(shape, MixtureShape):
            return kept * shape.intermediate_size
        share = len(shape.experts.layers) / shape.num_hidden_layers
        routed = kept * shape.experts.shared_width + mixtures.kept_values(shape, self._value)
        return share * routed + (1 - share) * kept * shape.intermediate_size

    def _experts(self) -> dict[str, float]:
        if not isinstance(shape := self._shape, MixtureShape):
            return {}
        values = mixtures.passing_values(
            shape,
            self._load.positions,
            by_expert=self._on_cpu,
            is_trained=not self._setup.lora,
            is_adapted=bool(self._setup.lora) and self._census.adapts_experts,
        )
        return {"experts": values * self._value}

    def _attention(self) -> float:
        if self._flashes:
            return 0
        shape, load = self._shape, self._load
        if self._on_cpu:
            # The arrays that all layers use, and three tables for each of two threads.
            heads, kv_heads = shape.num_attention_heads, shape.num_key_value_heads
            shared = load.positions * shape.head_dim * (3 * heads + 6 * kv_heads)
            return 4 * (shared + 6 * load.block * heads / kv_heads)
        layers = 1 if self._runtime.recompute else shape.num_hidden_layers
        scores = load.dense_pairs * shape.num_attention_heads
        return scores * (layers * (4 if self._value == 4 else 6) + 12) + load.dense_pairs * 4

    def _pictures(self) -> dict[str, float]:
        if not isinstance(self._shape, VisionShape):
            return {}
        is_trained, recomputes = (
            self._census.trains_tower[bool(self._setup.lora)],
            self._runtime.recompute,
        )
        values = tower_values(
            self._shape.tower, self._load, is_trained=is_trained, recomputes=recomputes
        )
        return {"tower": values * self._value}

    def _head(self) -> float:
        vocabulary, labels = self._shape.vocab_size, self._load.labels
        rows = (Ops if self._on_cpu else CardOps).labels_at_once(vocabulary)
        if not self._on_cpu:
            copies = min(2, math.ceil(labels / rows)) * self._trains_head
            return min(labels, rows) * 3 * vocabulary * 4 + copies * self._census.head * self._value
        is_rounded, kept = self._operand == 2, min(labels, rows * KEPT_CHUNKS)
        passing = min(labels, rows) * (is_rounded or labels > kept)
        of_the_table = 4 * self._trains_head + 2 * is_rounded
        return (kept * self._operand + passing * 4) * vocabulary + of_the_table * self._census.head
