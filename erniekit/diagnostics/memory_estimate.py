"""Estimate the peak memory of one rank, by counting what each part of a step holds.

`ParamCounts` measures the model and `Workload` the real packs. `Estimator` combines the two with
a `Setup`, so that other settings can be tried without reading either again.
"""

import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from erniekit.checkpoint.loading import bf16_candidates
from erniekit.config import FinetuningArguments
from erniekit.config.runtime import GRADIENT_BUCKET, SMALL_GRADIENT, STAGE_2_BUCKET, Runtime
from erniekit.data.batching.batch import Batch, read_batch
from erniekit.data.batching.completions import pack_completions
from erniekit.data.batching.forest import FlatBatch, flatten
from erniekit.data.batching.loader import BatchLoader
from erniekit.data.index.dataset import Dataset
from erniekit.models.config import LayerNorms, StepSizes
from erniekit.models.layers import Embedding
from erniekit.models.lora import LoRA
from erniekit.models.model import Model
from erniekit.models.placement import get_placement, local_size
from erniekit.models.trainable import TrainableSpec
from erniekit.models.vision import VisionModel
from erniekit.ops.attention import BLOCK_SCORES
from erniekit.ops.collectives import Degrees
from erniekit.ops.cpu.attention import attention_blocks
from erniekit.ops.cpu.layers import KEPT_CHUNKS
from erniekit.ops.fused import PATCHES_PER_PASS, FusedOps
from erniekit.ops.quantization import QUANTIZED_TYPES
from erniekit.ops.reference import Ops

#: By device: the bytes of a process before any tensor, and the share of a step's temporary tensors
#: that fragmentation wastes. The CPU's are measured. A CUDA context and XPU's workspace are not.
_OVERHEADS = {"cpu": (480 << 20, 0.15), "gpu": (1 << 30, 0.1), "xpu": (3 << 30, 0.1)}
_DATA_PARALLEL_BUCKET_BYTES = 25 << 20
#: For each value of a quantised matrix: its float32 before and after scaling.
_BYTES_TO_DEQUANTISE = 8
_MAX_SAMPLED_PACKS, _MAX_SAMPLED_POSITIONS = 256, 1 << 20


class _ByMethod(NamedTuple):
    """A fact that differs between full fine-tuning and LoRA."""

    full: int
    lora: int


class ParamCounts:
    """The sizes of one rank's part of a model that its memory depends on, in numbers of values.

    The model must still be empty, and have no adapters.

    Attributes:
        layer, dense_layer: The largest block, with and without its experts.
        adapters: The number of adapted matrices that are not experts.
        adapter_inputs: The sum of the adapted layers' input widths.
        small: The trained weights whose gradients an accelerator joins, in full fine-tuning.
        adapter_widths, widest_adapter: Per unit of rank, all of LoRA's values and its largest.
        saved, largest_saved: What LoRA trains whole (`modules_to_save`), and the largest of it.
        quantised, largest_quantised: What a quantised type holds, and its largest matrix.
        largest_stack: The largest of those that stack experts, which an accelerator expands whole.
        bf16, bf16_unquantised: What the CPU holds in bfloat16, and the part never quantised.
    """

    def __init__(
        self,
        model: Model,
        spec: TrainableSpec,
        compute_dtype: str,
        degrees: Degrees,
        *,
        stored_in_bf16: bool,
    ) -> None:
        def local_shape(parameter: Any) -> list[int]:
            return get_placement(parameter).local_shape(parameter.shape, degrees)

        def size(parameters: Iterable[Any]) -> int:
            return sum(local_size(parameter, degrees) for parameter in parameters)

        self.config = model.config
        self.unfrozen = size(model.trained_parameters().values())
        trained = (size([p]) for p in model.trained_parameters().values())
        self.small = sum(count for count in trained if count < SMALL_GRADIENT)
        self.weights = size(model.parameters())
        self.largest_weight = max(size([p]) for p in model.parameters())
        self.head = size([model.head.weight])
        blocks = [block.parameters() for block in model.blocks() if block.sublayers()]
        # The head, which is as large as the embeddings, is counted by itself.
        others = (block for block in model.blocks() if not isinstance(block, Embedding))
        self.layer = max(size(block.parameters()) for block in others)
        self.dense_layer = max(size(p for p in block if p.ndim != 3) for block in blocks)

        layers = dict(model.named_sublayers())
        targets = [layers[path].weight for path in spec.adapters or model.lora_targets()]
        adapted = list(map(local_shape, targets))
        self.adapters = sum(len(shape) == 2 for shape in adapted)
        self.adapts_experts = self.adapters < len(adapted)
        self.adapter_inputs = sum(shape[0 if len(shape) == 2 else 2] for shape in adapted)
        self.adapter_widths = sum(math.prod(shape[:-2]) * sum(shape[-2:]) for shape in adapted)
        self.widest_adapter = max((math.prod(s[:-2]) * max(s[-2:]) for s in adapted), default=0)
        whole = [p for path, p in model.named_parameters() if path in spec.full_parameters]
        saved = {p.name: size([p]) for p in whole} if spec.adapters else {}
        self.saved, self.largest_saved = sum(saved.values()), max(saved.values(), default=0)

        frozen = {p.name: local_shape(p) for p in model.projections() if p.name not in saved}
        self.quantised = sum(map(math.prod, frozen.values()))
        self.largest_quantised = max((math.prod(s[-2:]) for s in frozen.values()), default=0)
        self.largest_stack = max((math.prod(s) for s in frozen.values() if len(s) == 3), default=0)
        bf16 = []
        if stored_in_bf16 or compute_dtype == "bfloat16":
            bf16 = [p for p in bf16_candidates(model, compute_dtype) if p.name not in saved]
        self.bf16 = _ByMethod(size(p for p in bf16 if p.stop_gradient), size(bf16))
        self.bf16_unquantised = size(p for p in bf16 if p.name not in frozen)

        head = model.head.weight
        self.trains_head = _ByMethod(not head.stop_gradient, head.name in saved)
        encoder = (
            model.vision_encoder.backbone.parameters() if isinstance(model, VisionModel) else ()
        )
        unfrozen = {parameter.name for parameter in encoder if not parameter.stop_gradient}
        under_lora = {*saved, *(weight.name for weight in targets)}
        self.trains_vision_encoder = _ByMethod(bool(unfrozen), bool(unfrozen & under_lora))


class BatchStats(NamedTuple):
    """The sizes of one pack, or of a batch, that memory depends on."""

    positions: float
    labels: float
    #: Query-key pairs under a dense mask, and in the largest of the CPU's attention blocks.
    dense_pairs: float
    block_pairs: float
    #: Patches in all its images, and in its largest grid.
    patches: float = 0
    grid_patches: float = 0

    @classmethod
    def from_flat(cls, flat: FlatBatch) -> "BatchStats":
        blocks = [len(b.queries) * len(b.keys) for b in attention_blocks(flat.visible_until)]
        images = {span.resized.key: span.resized for span in flat.images}.values()
        grids = [rows * columns for image in images for rows, columns in image.layout.grids]
        text = len(flat.ids), len(flat.labels), len(flat.ids) ** 2, max(blocks)
        return cls(*text, sum(grids), max(grids, default=0))

    def cut_to(self, max_seq_len: int) -> "BatchStats":
        """Approximate the pack's sizes if it were cut to that length."""
        share = min(1, max_seq_len / self.positions)
        # Dense pairs shrink with the square of the length, and a grid does not shrink.
        return BatchStats(*np.multiply(self, share ** np.array([1, 1, 2, 1, 1, 0])))


class Workload:
    """The sizes of a run's first packs. If it has more, its longest sequence is counted too."""

    def __init__(self, loader: BatchLoader, args: FinetuningArguments) -> None:
        dataset = loader.dataset
        self.max_seq_len: int = dataset.preprocessor.settings.max_seq_len
        count = min(_MAX_SAMPLED_PACKS, max(1, _MAX_SAMPLED_POSITIONS // self.max_seq_len))
        has_only_prompts = dataset.preprocessor.task.has_only_prompts
        packs: list[Callable[[], Batch]] = []
        #: The packs in the largest of the sampled steps.
        self.packs_per_step = 1
        for step in itertools.islice(
            loader.steps(0), args.max_steps if args.max_steps > 0 else None
        ):
            of_step = [partial(read_batch, dataset, [pack], 1) for pack in step.packs]
            if has_only_prompts:
                of_step = _with_longest_completions([read() for read in of_step], dataset, args)
            packs += of_step
            self.packs_per_step = max(self.packs_per_step, len(of_step))
            if len(packs) > count:
                break
        self._packs = [BatchStats.from_flat(flatten(read().forest)) for read in packs[:count]]
        self._has_more = len(packs) > count
        #: With `packing_size`, a pack's length does not follow max_seq_len.
        self._is_cut = not loader.plan.packing_size
        if self._has_more:
            longest = max(s.index.branches["length"].max(initial=1) for s in dataset.sources)
            if has_only_prompts:
                longest += args.max_completion_length
            stats = BatchStats.from_flat(FlatBatch.from_sequence(np.zeros(longest, np.int64)))
            self._packs.append(stats._replace(labels=min(longest, self._packs[0].labels)))

    def largest_batches(self, batch_size: int, max_seq_len: int) -> list[BatchStats]:
        """Return the batches that are the largest in some respect."""
        packs = np.array([p.cut_to(max_seq_len) if self._is_cut else p for p in self._packs])
        largest = BatchStats(*packs.max(axis=0))
        maxima = {"block_pairs": largest.block_pairs, "grid_patches": largest.grid_patches}
        if self._has_more and batch_size > len(packs):
            packs *= batch_size / len(packs)
        sums = np.add.reduceat(packs, range(0, len(packs), batch_size))
        return [BatchStats(*sums[row])._replace(**maxima) for row in set(sums.argmax(axis=0))]


def _with_longest_completions(
    batches: list[Batch], dataset: Dataset, args: FinetuningArguments
) -> list[partial[Batch]]:
    """Return what makes each pack of a step of prompts, if all completions reach their limit."""
    length, pieces = args.max_completion_length, []
    for [prompt] in (piece for batch in batches for pack in batch.packs for piece in pack):
        tokens = np.append(prompt.tokens, np.zeros(length - 1, np.uint32))
        labels = np.append(prompt.labels[1:], np.zeros(length, np.int64))
        pieces += [[prompt._replace(tokens=tokens, labels=labels)]] * args.completions_per_prompt
    packs = pack_completions(pieces, dataset.preprocessor.settings)
    return [partial(Batch.from_packs, [[*p.values()]], batches[0].pack_format, 1) for p in packs]


@dataclass(frozen=True, kw_only=True)
class Setup:
    """The settings that memory depends on."""

    runtime: Runtime
    lora: LoRA | None
    #: Whether the run starts from an adapter, whose rank no setting changes.
    keeps_rank: bool
    #: The data-parallel ranks.
    ranks: int
    nodes: int
    batch_size: int
    packs_per_step: int
    #: Whether `samples_per_step` sizes a step, which then keeps its size under any layout.
    is_sized_in_samples: bool
    max_seq_len: int

    @property
    def degrees(self) -> Degrees:
        return Degrees(self.runtime.tensor_parallel, self.runtime.expert_parallel)


@dataclass(frozen=True)
class Estimator:
    """Estimates the peak memory of one model on one workload, for any Setup."""

    counts: Callable[[Degrees], ParamCounts]
    workload: Workload
    #: Whether the device has FlashMask in half precision.
    has_flashmask: bool
    #: The parameters of a teacher, a reference and reward models, that one rank holds.
    other_parameters: Callable[[Degrees], int]

    def parts(self, setup: Setup) -> dict[str, int]:
        """Return the bytes of each part at the moment of the peak, so they add up to it."""
        batches = self.workload.largest_batches(setup.batch_size, setup.max_seq_len)
        moments = [m for batch in batches for m in _StepMemory(self, setup, batch).moments()]
        return {k: round(v) for k, v in max(moments, key=lambda m: sum(m.values())).items()}

    def peak(self, setup: Setup) -> int:
        return sum(self.parts(setup).values())


class _StepMemory:
    """The memory of one step on one batch. Each method gives one part, in bytes."""

    def __init__(self, estimator: Estimator, setup: Setup, batch: BatchStats) -> None:
        self._counts = counts = estimator.counts(setup.degrees)
        self._runtime = runtime = setup.runtime
        self._config, self._setup, self._batch = counts.config, setup, batch
        self._other_parameters = estimator.other_parameters(setup.degrees)
        self._on_cpu = runtime.device == "cpu"
        # The bytes of a weight, of a matmul's operand, of an activation and of a gradient.
        self._weight_bytes = 4 if runtime.weight_dtype == "float32" else 2
        self._operand_bytes = 4 if runtime.compute_dtype == "float32" else 2
        self._value_bytes = 4 if self._on_cpu else self._operand_bytes
        self._grad_bytes = 4 if runtime.master_grad else self._weight_bytes
        self._stage = runtime.stage(setup.ranks)  # ZeRO's.
        self._shards = runtime.sharding_group(setup.ranks)
        may_fuse = self._value_bytes == 2 and "attention" not in runtime.reference_ops
        step = StepSizes(
            positions=batch.positions,
            dense_pairs=batch.dense_pairs,
            block_pairs=batch.block_pairs,
            on_cpu=self._on_cpu,
            has_flashmask=estimator.has_flashmask and may_fuse,
            value_bytes=self._value_bytes,
            operand_bytes=self._operand_bytes,
            has_lora=bool(setup.lora),
            adapts_experts=counts.adapts_experts,
            degrees=setup.degrees,
        )
        layers = self._config.layers
        mixers = (layer.mixer.divided(runtime.tensor_parallel) for layer in layers)
        self._mixers = [mixer.memory(self._config, step) for mixer in mixers]
        self._feed_forwards = [layer.feed_forward.memory(self._config, step) for layer in layers]
        self._trains_head = self._for_method(counts.trains_head)
        # Numbers of trained values: all, the largest tensor, and the fullest rank's shard.
        self._trained, self._largest_trained = counts.unfrozen, counts.largest_weight
        if lora := setup.lora:
            self._trained = counts.adapter_widths * lora.rank + counts.saved
            self._largest_trained = max(counts.widest_adapter * lora.rank, counts.largest_saved)
        self._owned = self._trained / self._shards
        if self._stage in (1, 2):  # These give each weight to one rank, whole.
            self._owned = max(self._owned, self._largest_trained)

    def moments(self) -> list[dict[str, float]]:
        """Return the parts at the moments that may be the peak.

        The backward pass begins with all activations, and ends with all gradients. The update
        then copies the small ones.
        """
        setup = self._setup
        gradients = (self._owned if self._stage >= 2 else self._trained) * self._grad_bytes
        accumulates = setup.packs_per_step > setup.batch_size * setup.ranks
        at_start = {
            "gradients": (gradients if accumulates else 0) + self._buckets(),
            "activations": self._activations(),
            "attention": self._attention(),
            "head": self._head(),
            **self._vision_encoder(),
            **self._experts(),
        }
        at_end = dict.fromkeys(at_start, 0.0) | {
            "gradients": gradients + self._buckets(),
            "activations": self._layer_activations(),
            # A tied embedding's second gradient is added to its first.
            "head": self._counts.head * self._grad_bytes if self._trains_head else 0,
            **self._experts(),
        }
        at_update = dict.fromkeys(at_start, 0.0) | {
            "gradients": gradients + self._buckets() + self._joined_gradients()
        }
        permanent = {"weights": self._weights(), "optimizer": self._optimizer()}
        if self._other_parameters:
            size = self._operand_bytes if self._on_cpu else self._weight_bytes
            permanent["other_models"] = self._other_parameters * size
        process, wasted = _OVERHEADS.get(self._runtime.kind, (0, 0.1))
        return [
            {**permanent, **temporary, "overhead": process + wasted * sum(temporary.values())}
            for temporary in (at_start, at_end, at_update)
        ]

    def _for_method(self, fact: _ByMethod) -> int:
        return fact.lora if self._setup.lora else fact.full

    def _weights(self) -> float:
        counts = self._counts
        count: float = counts.weights + (self._trained - counts.saved if self._setup.lora else 0)
        if self._stage == 3:
            count = count / self._shards + counts.head + counts.layer
        bf16, quantised = self._for_method(counts.bf16), 0.0
        if kind := self._runtime.quantisation:
            count -= counts.quantised
            bf16 = counts.bf16_unquantised
            quantised = counts.quantised * QUANTIZED_TYPES[kind].bytes_per_value
            quantised += counts.largest_quantised * _BYTES_TO_DEQUANTISE
            if not self._on_cpu:  # A stack before and after scaling.
                quantised += counts.largest_stack * 2 * self._operand_bytes
        return count * self._weight_bytes + quantised - (2 * bf16 if self._on_cpu else 0)

    def _optimizer(self) -> float:
        """AdamW's two moments, and the master weights under half precision."""
        count = min(self._owned, self._largest_trained) if self._runtime.offload else self._owned
        return count * (8 if self._weight_bytes == 4 else 12)

    def _buckets(self) -> float:
        """The buffers that Paddle copies gradients into, to send them."""
        whole = self._trained * self._grad_bytes
        if self._stage == 3 and not self._setup.lora:  # A block's are whole until they are sent.
            return (self._counts.head + self._counts.layer) * self._grad_bytes
        if self._stage == 2:
            return min(whole, STAGE_2_BUCKET * self._grad_bytes) * (1 - 1 / self._shards)
        is_plain = not (self._stage or self._runtime.master_grad or self._setup.degrees.ranks > 1)
        is_plain_parallel = self._setup.ranks > 1 and is_plain
        return whole + min(whole, _DATA_PARALLEL_BUCKET_BYTES) if is_plain_parallel else 0

    def _joined_gradients(self) -> float:
        """An accelerator's copy of the small gradients, and a bucket in float32 for the norm."""
        if self._on_cpu:
            return 0
        small = (self._trained if self._setup.lora else self._counts.small) / self._shards
        upcast = min(small, GRADIENT_BUCKET) * 4 if self._grad_bytes == 2 else 0
        return small * self._grad_bytes + upcast

    def _activations(self) -> float:
        layers, layer = self._config.num_hidden_layers, self._layer_activations()
        if self._runtime.recompute:  # Gradient checkpointing keeps only each layer's input.
            inputs = self._batch.positions * self._config.hidden_size * self._weight_bytes
            return layers * inputs + 2 * layer
        return (layers + 0.5) * layer

    def _layer_activations(self) -> float:
        """What a layer keeps for the backward pass, as a mean over the layers."""
        config, counts, lora = self._config, self._counts, self._setup.lora
        layers = config.num_hidden_layers
        saved = sum(part.saved for part in (*self._mixers, *self._feed_forwards))
        saved += sum(self._norm_activations(layer.norms) for layer in config.layers)
        width = 0.0
        if lora:
            width += counts.adapters / layers * lora.rank
            if lora.dropout:
                width += counts.adapter_inputs / layers * 1.5
        # Autocast keeps a copy of the weights, but for those of experts.
        copies = counts.dense_layer if self._weight_bytes != self._value_bytes else 0
        return saved / layers + (self._batch.positions * width + copies) * self._value_bytes

    def _norm_activations(self, norms: LayerNorms) -> float:
        """The inputs of a layer's norms, and of the first matmuls of its two parts."""
        operands = 2
        if self._on_cpu and self._operand_bytes == 4:  # It then recomputes a norm's result.
            operands = [norms.mixer_input, norms.feed_forward_input].count(None)
        size = (len(norms) - norms.count(None)) * self._value_bytes + operands * self._operand_bytes
        return self._batch.positions * self._config.hidden_size * size

    def _experts(self) -> dict[str, float]:
        """The temporaries at the height of one MoE layer's backward pass."""
        if not self._config.routers:
            return {}
        return {"experts": max(part.temporary for part in self._feed_forwards)}

    def _attention(self) -> float:
        scores = [part.saved_scores for part in self._mixers]
        kept = max(scores) if self._runtime.recompute else sum(scores)
        return kept + max(part.temporary for part in self._mixers)

    def _vision_encoder(self) -> dict[str, float]:
        encoder = self._config.vision_config
        if not encoder:
            return {}
        patches, grid = self._batch.patches, self._batch.grid_patches
        # The inputs of norms, matmuls, RoPE, attention and GELU.
        hidden_copies = 14 if encoder.rope_theta else 10
        layer = hidden_copies * encoder.hidden_size + 3 * encoder.intermediate_size
        pixels = 3 * encoder.patch_size**2 * (3 + (encoder.temporal_patch_size or 1)) * patches
        projector = 5 * encoder.hidden_size * (1 + len(encoder.deepstack_layers)) * patches
        if self._for_method(self._counts.trains_vision_encoder):
            kept = encoder.num_hidden_layers * layer
            if self._runtime.recompute:
                kept = encoder.num_hidden_layers * encoder.hidden_size + 2 * layer
            scores = min(BLOCK_SCORES, encoder.num_attention_heads * grid**2)
            activations = kept * patches + 4 * scores
        else:  # It computes a few grids at a time, and keeps nothing for the backward pass.
            at_once = 2 * grid if self._on_cpu else max(2 * grid, PATCHES_PER_PASS)
            activations = layer * min(patches, at_once)
        return {"tower": (pixels + projector + activations) * self._value_bytes}

    def _head(self) -> float:
        """The logits, which are computed in chunks, and the head's copies and gradient."""
        if score_head := self._config.score_head:
            return self._batch.labels * len(score_head.labels) * 4 + self._counts.head * 4
        labels, head = self._batch.labels, self._counts.head
        vocab_size = head // self._config.hidden_size
        chunk = (Ops if self._on_cpu else FusedOps).labels_per_chunk(vocab_size)
        if not self._on_cpu or self._config.logit_softcap:  # As the reference computes it.
            copies = min(2, math.ceil(labels / chunk)) if self._trains_head else 0
            return min(labels, chunk) * 3 * vocab_size * 4 + copies * head * self._value_bytes
        is_bf16 = self._operand_bytes == 2
        kept = min(labels, chunk * KEPT_CHUNKS if self._trains_head else chunk * is_bf16)
        temporary = min(labels, chunk) if is_bf16 or labels > kept else 0
        head_bytes = (4 if self._trains_head else 0) + (2 if is_bf16 else 0)
        return (kept * self._operand_bytes + temporary * 4) * vocab_size + head_bytes * head
