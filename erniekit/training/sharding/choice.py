"""From an empty model to one that is ready to train, under the runtime's sharding."""

import paddle

from erniekit import distributed
from erniekit.config import FinetuningArguments
from erniekit.models.lora import LoRA, add_adapters
from erniekit.models.model import Model
from erniekit.models.store.files import ModelFiles
from erniekit.models.store.loading import Loader
from erniekit.runtime import Runtime
from erniekit.training.gradients import GradientGate
from erniekit.training.optimizer import AdamW, Schedule
from erniekit.training.sharding.groups import Groups
from erniekit.training.sharding.stage1 import Stage1
from erniekit.training.sharding.stage2 import Stage2
from erniekit.training.sharding.stage3 import Stage3
from erniekit.training.sharding.unsharded import Unsharded

#: By `Runtime.stage`.
_SHARDINGS: tuple[type[Unsharded], ...] = (Unsharded, Stage1, Stage2, Stage3)


def load_for_training(
    files: ModelFiles,
    model: Model,
    lora: LoRA | None,
    run: FinetuningArguments,
    runtime: Runtime,
    schedule: Schedule,
) -> Unsharded:
    """Every rank calls this."""
    loader, ranks = Loader(files, model), distributed.world_size()
    if lora:
        paddle.seed(run.seed)
        add_adapters(model, dict.fromkeys(model.lora_targets(lora.targets), lora))
        # One seed gives other numbers on another model of card.
        for matrix in model.trained_parameters().values() if ranks > 1 else ():
            paddle.distributed.broadcast(matrix, 0)
    if runtime.device == "cpu":
        loader.keep_narrow()
    loader.quantise(runtime.quantisation)
    groups = Groups.join(runtime.sharding_group(ranks))
    gate = GradientGate(run.max_grad_norm, runtime, groups)
    adamw = AdamW(model, run, runtime, schedule, gate)
    return _SHARDINGS[runtime.stage(ranks)](model, loader, adamw, runtime, groups)
