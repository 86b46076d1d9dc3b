"""From an empty model to one that is ready to train, under the runtime's sharding."""

import paddle

from erniekit import distributed
from erniekit.config import FinetuningArguments
from erniekit.models.lora import adapters_of
from erniekit.models.store.subject import Subject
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
    subject: Subject, run: FinetuningArguments, runtime: Runtime, schedule: Schedule
) -> Unsharded:
    """Every rank calls this."""
    model, loader, ranks = subject.model, subject.adapted(run.seed), distributed.world_size()
    # One seed gives other numbers on another model of card.
    for adapter in adapters_of(model).values() if ranks > 1 else ():
        for matrix in (adapter.lora_A, adapter.lora_B):
            paddle.distributed.broadcast(matrix, 0)
    if runtime.device == "cpu":
        loader.keep_narrow(runtime.compute_dtype)
    loader.quantise(runtime.quantisation)
    groups = Groups.join(runtime.sharding_group(ranks))
    gate = GradientGate(run.max_grad_norm, runtime, groups)
    adamw = AdamW(model, run, runtime, schedule, gate)
    return _SHARDINGS[runtime.stage(ranks)](model, loader, adamw, runtime, groups)
