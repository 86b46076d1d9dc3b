"""Data parallelism, and ZeRO stages 1 and 2, which shard the optimizer state and the gradients.

`stage3.py` shards the weights too.
"""

import contextlib
import logging
from typing import Any, NamedTuple

import paddle
from numpy.typing import NDArray
from paddle import Tensor
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_optimizers.dygraph_optimizer import DygraphShardingOptimizer
from paddle.distributed.fleet.meta_parallel.sharding.group_sharded_optimizer_stage2 import (
    GroupShardedOptimizerStage2,
)
from paddle.distributed.fleet.meta_parallel.sharding.group_sharded_stage2 import GroupShardedStage2
from paddle.distributed.fleet.utils import log_util, mix_precision_utils

from erniekit.checkpoint.loading import WeightLoader, to_array
from erniekit.config.runtime import STAGE_2_BUCKET, Runtime
from erniekit.models.model import Model
from erniekit.models.safetensors_io import Arrays
from erniekit.training.optimizer import AdamW


class ShardingGroups(NamedTuple):
    """The process groups that this rank is in. None stands for this rank alone.

    `shards` divide one copy of the training state between them. `replicas` hold the same part.
    """

    shards: Any = None
    replicas: Any = None

    @classmethod
    def create(cls, ranks: int, degree: int) -> "ShardingGroups":
        """Divide the data-parallel ranks into groups of `degree` shards. Every rank calls this."""
        if degree == 1:
            return cls(replicas=paddle.distributed.get_group() if ranks > 1 else None)
        log_util.set_log_level(logging.ERROR)
        strategy = fleet.DistributedStrategy()
        strategy.hybrid_configs = {"dp_degree": ranks // degree, "sharding_degree": degree}
        fleet.init(is_collective=True, strategy=strategy, log_level=logging.ERROR)
        topology = fleet.get_hybrid_communicate_group()
        replicas = topology.get_data_parallel_group() if ranks > degree else None
        return cls(topology.get_sharding_parallel_group(), replicas)


class DataParallel:
    """A model and its optimizer, both replicated on every rank. The ZeRO stages extend this.

    It loads the weights into the empty model that it is given. Every rank calls its methods
    together.
    """

    def __init__(
        self,
        model: Model,
        loader: WeightLoader,
        adamw: AdamW,
        runtime: Runtime,
        groups: ShardingGroups,
    ) -> None:
        self.model, self.adamw, self.groups, self.runtime = model, adamw, groups, runtime
        self.parameters = model.trained_parameters()
        #: What training calls in the place of the model, and of AdamW.
        self.wrapped: Any = model
        self.optimizer: Any = adamw
        if runtime.master_grad:
            _give_master_gradients(model)
            self.optimizer = mix_precision_utils.MixPrecisionOptimizer(adamw)
        self._wrap(loader)
        # This moves the master weights that Paddle has made on the accelerator. On the CPU, state
        # that is made after the first pass would fragment the memory that the next pass needs.
        if runtime.offload or runtime.device == "cpu":
            for path in self.parameters:
                self.local_state(path)

    def _wrap(self, loader: WeightLoader) -> None:
        """Load the weights, and wrap the model and the optimizer for this kind of sharding."""
        loader.fill_all()
        # This averages during the backward pass, but knows nothing of master gradients.
        if self.groups.replicas and not self.runtime.master_grad:
            for parameter in self.model.parameters():
                parameter.no_sync = parameter.stop_gradient  # Each rank has read those itself.
            self.wrapped = paddle.DataParallel(self.model)
            self.adamw.scaler.replicas = None

    def accumulating(self, *, is_last: bool) -> Any:
        """Return the context for a micro-batch's passes. Only a step's last one syncs gradients."""
        waits = isinstance(self.wrapped, paddle.DataParallel) and not is_last
        return self.wrapped.no_sync() if waits else contextlib.nullcontext()

    def optimizer_step(self) -> None:
        """Clip the accumulated gradients, update the weights, and clear the gradients."""
        self.optimizer.step()
        self.optimizer.clear_grad(set_to_zero=False)

    def close(self) -> None:
        """Free the tensors. Paddle's hooks tie them into cycles that Python cannot collect."""
        for parameter in self.model.parameters():
            parameter.clear_gradient(False)
            parameter._clear_data()
            vars(parameter).clear()
        holders: list[Any] = [self.wrapped, self.optimizer, self.adamw]
        for holder in holders:
            if holder is not self.model:
                vars(holder).clear()

    def local_weight(self, path: str) -> Tensor:
        """Return this rank's shard of a trained weight."""
        return self.parameters[path]

    def local_state(self, path: str) -> dict[str, Tensor]:
        """Return this rank's shard of a weight's optimizer state, by kind. Empty if it has none."""
        return self.adamw.get_state(self.parameters[path])

    def full_weight(self, path: str) -> NDArray[Any]:
        """Gather a trained weight from all shards."""
        return to_array(self.parameters[path])

    def full_state(self, path: str, kind: str, shape: list[int]) -> NDArray[Any]:
        """Gather one kind of a weight's optimizer state from all shards."""
        return to_array(self.local_state(path)[kind])

    def shard(self, path: str, whole: NDArray[Any]) -> NDArray[Any]:
        """Return this rank's shard of an array that has the weight's shape."""
        return whole

    def full_weights(self) -> Arrays:
        return ((path, self.full_weight(path)) for path in self.parameters)


def _give_master_gradients(model: Model) -> None:
    """Have gradients add up in float32. Paddle would hook frozen weights too, which fails."""
    for parameter in model.parameters():
        if parameter.stop_gradient:
            parameter.main_grad = None
    mix_precision_utils.MixPrecisionLayer(model, "bfloat16")  # It only checks the type's name.


class ShardedOptimizer(DataParallel):
    """What stages 1 and 2 have in common: each weight's optimizer state is whole on one rank."""

    #: A parameter's generated name -> its owner's rank in the sharding group.
    _owners: dict[str, int]

    def local_state(self, path: str) -> dict[str, Tensor]:
        is_mine = self._owners[self.parameters[path].name] == self.groups.shards.rank
        return super().local_state(path) if is_mine else {}

    def full_state(self, path: str, kind: str, shape: list[int]) -> NDArray[Any]:
        local, group = self.local_state(path), self.groups.shards
        if local:
            values = paddle.to_tensor(to_array(local[kind]))
        else:
            values = paddle.zeros(shape, "float32")
        owner = group.ranks[self._owners[self.parameters[path].name]]
        paddle.distributed.broadcast(values, owner, group)
        return to_array(values)


class Stage1(ShardedOptimizer):
    """ZeRO stage 1: shards the optimizer state."""

    def _wrap(self, loader: WeightLoader) -> None:
        loader.fill_all()
        self._topology = fleet.get_hybrid_communicate_group()
        self.optimizer = DygraphShardingOptimizer(self.adamw, self._topology)
        self._owners = self.optimizer._param2rank

    def optimizer_step(self) -> None:
        self.optimizer.reduce_gradients(list(self.parameters.values()), self._topology)
        super().optimizer_step()


class Stage2(ShardedOptimizer):
    """ZeRO stage 2: shards the gradients too. Each goes to its owner as soon as it is made."""

    def _wrap(self, loader: WeightLoader) -> None:
        loader.fill_all()
        placement = {"group": self.groups.shards, "device": self.runtime.kind}
        # Paddle gives each in turn to the emptiest rank, so a large one must not come last.
        weights = sorted(self.parameters.values(), key=lambda weight: -int(weight.size))
        self.optimizer = GroupShardedOptimizerStage2(
            weights, self.optimizer, pretrain_sync_models=False, **placement
        )
        self.wrapped = GroupShardedStage2(
            self.model, self.optimizer, buffer_max_size=STAGE_2_BUCKET, **placement
        )
        self._owners = self.optimizer.param2rank

    def optimizer_step(self) -> None:
        self.optimizer.step()
        self.optimizer.clear_grad()
