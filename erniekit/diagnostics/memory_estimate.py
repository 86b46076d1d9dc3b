"""Estimate the peak memory of one rank, by counting what each part of a step holds."""

import itertools
import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from erniekit.checkpoint.loading import narrowable
from erniekit.config.runtime import STAGE_2_BUCKET, Runtime
from erniekit.data.batching.batch import read_batch
from erniekit.data.batching.forest import FlatBatch, flatten
from erniekit.data.batching.loader import BatchLoader
from erniekit.data.batching.plan import Entries
from erniekit.models.config import MoEModelConfig, VisionEncoderConfig, VisionModelConfig
from erniekit.models.lora import LoRA
from erniekit.models.model import Model
from erniekit.models.trainable import TrainableSpec
from erniekit.models.vision import VisionModel
from erniekit.ops.attention import BLOCK_SCORES
from erniekit.ops.cpu.attention import attention_blocks
from erniekit.ops.cpu.layers import KEPT_CHUNKS
from erniekit.ops.fused import FusedOps
from erniekit.ops.quantization import PACKINGS
from erniekit.ops.reference import Ops

# WAS-MODULE-DOC The sizes of a model that its memory depends on.


class ParamCounts:
    """An empty model's sizes, in numbers of values. It has no adapters yet."""

    def __init__(
        self, model: Model, tuning: TrainableSpec, compute_dtype: str, *, is_narrow: bool
    ) -> None:
        """`is_narrow` is whether its files are in bfloat16."""
        self.shape = model.shape
        self.unfrozen = sum(int(p.size) for p in model.trained_parameters().values())
        self.weights = sum(int(p.size) for p in model.parameters())
        self.largest_weight = max(int(p.size) for p in model.parameters())
        self.head = int(model.head.weight.size)
        blocks = [block for block in model.blocks() if block.sublayers()]
        self.layer = max(sum(int(p.size) for p in block.parameters()) for block in blocks)
        self.dense_layer = max(
            sum(int(p.size) for p in block.parameters() if p.ndim != 3) for block in blocks
        )
        layers = dict(model.named_sublayers())
        targets = [layers[path].weight for path in tuning.adapters or model.lora_targets()]
        adapted = [weight.shape for weight in targets]
        self.adapters = sum(len(shape) == 2 for shape in adapted)
        self.adapts_experts = self.adapters < len(adapted)
        self.adapter_inputs = sum(shape[0 if len(shape) == 2 else 2] for shape in adapted)
        self.adapter_widths = sum(math.prod(shape[:-2]) * sum(shape[-2:]) for shape in adapted)
        self.widest_adapter = max((math.prod(s[:-2]) * max(s[-2:]) for s in adapted), default=0)
        whole = [p for path, p in model.named_parameters() if path in tuning.whole]
        saved = {p.name: int(p.size) for p in whole if tuning.adapters}
        #: What LoRA trains whole, and the largest of it.
        self.saved, self.largest_saved = sum(saved.values()), max(saved.values(), default=0)
        #: Whether the head learns under full tuning, and under LoRA.
        self.trains_head = not model.head.weight.stop_gradient, model.head.weight.name in saved
        frozen = {p.name: p.shape for p in model.projections() if p.name not in saved}
        #: What a quantised type holds, and the largest matrix that is expanded from it.
        self.packed = sum(map(math.prod, frozen.values()))
        self.largest_packed = max((math.prod(shape[-2:]) for shape in frozen.values()), default=0)
        is_narrow |= compute_dtype == "bfloat16"
        narrow = [p for p in narrowable(model, compute_dtype) if is_narrow and p.name not in saved]
        self.narrow_unpacked = sum(int(p.size) for p in narrow if p.name not in frozen)
        #: What the CPU holds in bfloat16 under full tuning, and under LoRA.
        self.narrow = (
            sum(int(weight.size) for weight in narrow if weight.stop_gradient),
            sum(int(weight.size) for weight in narrow),
        )
        tower = model.sight.tower.parameters() if isinstance(model, VisionModel) else ()
        in_tower = {parameter.name for parameter in tower if not parameter.stop_gradient}
        under_lora = [*saved, *(weight.name for weight in targets)]
        #: Whether the tower learns under full tuning, and under LoRA.
        self.trains_tower = bool(in_tower), not in_tower.isdisjoint(under_lora)


# WAS-MODULE-DOC What a layer of experts holds during a step, in numbers of values.


def kept_values(shape: MoEModelConfig, value_bytes: int) -> float:
    """For each position, until the backward pass."""
    experts = shape.experts
    # The router computes in float32, and each pair has four indices.
    routing = 4 * (2 * experts.count + shape.hidden_size * (value_bytes != 4)) + 48 * experts.chosen
    return 2 * experts.chosen * experts.width + routing / value_bytes


def passing_values(
    shape: MoEModelConfig, positions: float, *, by_expert: bool, is_trained: bool, is_adapted: bool
) -> float:
    """At the height of one layer's backward pass. The CPU goes by expert, and a card takes all."""
    experts, hidden = shape.experts, shape.hidden_size
    pairs = positions * (1 if by_expert else experts.chosen)
    rows = pairs * ((3 + is_trained + 3 * is_adapted) * hidden + 8 * experts.width)
    # The experts' gradients are made one by one, and then stacked.
    return rows + is_trained * 2 * experts.count * experts.width * hidden


# WAS-MODULE-DOC What a vision model's tower holds during a step, in numbers of values.


def vision_encoder_values(
    shape: VisionEncoderConfig, load: "BatchStats", *, is_trained: bool, recomputes: bool
) -> float:
    """A frozen tower computes a few grids at a time, and keeps nothing for the backward pass."""
    # The inputs of norms, products, RoPE, attention and GELU.
    layer = (10 + 4 * bool(shape.rope_theta)) * shape.width + 3 * shape.inner_width
    pixels = 3 * shape.patch**2 * (3 + (shape.frames or 1)) * load.patches
    aligner = 5 * shape.width * (1 + len(shape.taps)) * load.patches
    if not is_trained:
        return pixels + aligner + layer * min(load.patches, 2 * load.grid)
    kept = shape.layers * shape.width + 2 * layer if recomputes else shape.layers * layer
    return (
        pixels + aligner + kept * load.patches + 4 * min(BLOCK_SCORES, shape.heads * load.grid**2)
    )


# WAS-MODULE-DOC What a run's packs ask of a model, counted on the real data.


_MOST_PACKS, _MOST_POSITIONS = 256, 1 << 20


class BatchStats(NamedTuple):
    """Of one pack, or of a batch."""

    positions: float
    labels: float
    #: Pairs of a query and a key under a dense mask, and in the largest of the CPU's blocks.
    dense_pairs: float
    block: float
    #: Of its images, and of its largest grid.
    patches: float = 0
    grid: float = 0

    @classmethod
    def of(cls, flat: FlatBatch) -> "BatchStats":
        blocks = [len(b.queries) * len(b.keys) for b in attention_blocks(flat.visible_until)]
        views = {one.view.key: one.view for one in flat.images}.values()
        grids = [rows * columns for view in views for rows, columns in view.layout.grids]
        of_text = len(flat.ids), len(flat.labels), len(flat.ids) ** 2, max(blocks)
        return cls(*of_text, sum(grids), max(grids, default=0))

    def within(self, max_seq_len: int) -> "BatchStats":
        """About what the pack would be if it were cut to that length."""
        share = min(1, max_seq_len / self.positions)
        return BatchStats(*np.multiply(self, share ** np.array([1, 1, 2, 1, 1, 0])))


class Workload:
    def __init__(self, stream: BatchLoader, max_steps: int) -> None:
        """Looks at the first packs. If the run has more, its longest sequence is counted too."""
        dataset = stream.dataset
        self.max_seq_len: int = dataset.preprocessor.settings.max_seq_len
        count = min(_MOST_PACKS, max(1, _MOST_POSITIONS // self.max_seq_len))
        steps = itertools.islice(stream.steps(0), max_steps if max_steps > 0 else None)
        packs: list[Entries] = []
        #: In the largest step that is looked at.
        self.packs_per_step = 1
        for step in steps:
            packs += step.packs
            self.packs_per_step = max(self.packs_per_step, len(step.packs))
            if len(packs) > count:
                break
        self._packs = [
            BatchStats.of(flatten(read_batch(dataset, [pack], 1).forest)) for pack in packs[:count]
        ]
        self._has_more = len(packs) > count
        #: With `packing_size`, a pack's length does not follow max_seq_len.
        self._is_cut = not stream.plan.packing_size
        if self._has_more:
            longest = max(s.index.branches["length"].max(initial=1) for s in dataset.sources)
            load = BatchStats.of(FlatBatch.of_sequence(np.zeros(longest, np.int64)))
            self._packs.append(load._replace(labels=min(longest, self._packs[0].labels)))

    def batches(self, batch_size: int, max_seq_len: int) -> list[BatchStats]:
        """Those that are the largest in some respect."""
        loads = np.array(
            [pack.within(max_seq_len) if self._is_cut else pack for pack in self._packs]
        )
        largest = BatchStats(*loads.max(axis=0))
        if self._has_more and batch_size > len(loads):
            loads *= batch_size / len(loads)
        sums = np.add.reduceat(loads, range(0, len(loads), batch_size))
        return [
            BatchStats(*sums[row])._replace(block=largest.block, grid=largest.grid)
            for row in set(sums.argmax(axis=0))
        ]


# WAS-MODULE-DOC The peak memory of one rank, by counting what each part of a step holds.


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
    census: ParamCounts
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
    def __init__(self, estimator: Estimator, setup: Setup, load: BatchStats) -> None:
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
            **self._images(),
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
        if not isinstance(shape, MoEModelConfig):
            return kept * shape.intermediate_size
        share = len(shape.experts.layers) / shape.num_hidden_layers
        routed = kept * shape.experts.shared_width + kept_values(shape, self._value)
        return share * routed + (1 - share) * kept * shape.intermediate_size

    def _experts(self) -> dict[str, float]:
        if not isinstance(shape := self._shape, MoEModelConfig):
            return {}
        values = passing_values(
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

    def _images(self) -> dict[str, float]:
        if not isinstance(self._shape, VisionModelConfig):
            return {}
        is_trained, recomputes = (
            self._census.trains_tower[bool(self._setup.lora)],
            self._runtime.recompute,
        )
        values = vision_encoder_values(
            self._shape.tower, self._load, is_trained=is_trained, recomputes=recomputes
        )
        return {"tower": values * self._value}

    def _head(self) -> float:
        vocabulary, labels = self._shape.vocab_size, self._load.labels
        rows = (Ops if self._on_cpu else FusedOps).labels_at_once(vocabulary)
        if not self._on_cpu:
            copies = min(2, math.ceil(labels / rows)) * self._trains_head
            return min(labels, rows) * 3 * vocabulary * 4 + copies * self._census.head * self._value
        is_rounded, kept = self._operand == 2, min(labels, rows * KEPT_CHUNKS)
        passing = min(labels, rows) * (is_rounded or labels > kept)
        of_the_table = 4 * self._trains_head + 2 * is_rounded
        return (kept * self._operand + passing * 4) * vocabulary + of_the_table * self._census.head
