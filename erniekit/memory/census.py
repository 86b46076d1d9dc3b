"""The sizes of a model that its memory depends on."""

import math

from erniekit.models.model import Model
from erniekit.models.store.loading import narrowable
from erniekit.models.tuning import Tuning
from erniekit.models.vision.model import VisionModel


class Census:
    """An empty model's sizes, in numbers of values. It has no adapters yet."""

    def __init__(
        self, model: Model, tuning: Tuning, compute_dtype: str, *, is_narrow: bool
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
