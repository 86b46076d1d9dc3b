"""Data parallelism, and sharding stages 1 and 2 (ZeRO): split optimizer state and gradients."""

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
from erniekit.distributed import ParallelDims
from erniekit.models.model import Model
from erniekit.models.safetensors_io import Arrays
from erniekit.training.optimizer import AdamW

# WAS-MODULE-DOC Which ranks divide one copy of the training state, and which hold the same part of
# it.


class ShardingGroups(NamedTuple):
    """Paddle's groups that this rank is in. None stands for this rank alone."""

    shards: Any = None
    replicas: Any = None

    @classmethod
    def join(cls, degree: int) -> "ShardingGroups":
        """Every rank calls this. `degree` ranks make a group of shards."""
        ranks = ParallelDims.from_env().world_size
        if degree == 1:
            return cls(replicas=paddle.distributed.get_group() if ranks > 1 else None)
        log_util.set_log_level(logging.ERROR)
        strategy = fleet.DistributedStrategy()
        strategy.hybrid_configs = {"dp_degree": ranks // degree, "sharding_degree": degree}
        fleet.init(is_collective=True, strategy=strategy, log_level=logging.ERROR)
        topology = fleet.get_hybrid_communicate_group()
        replicas = topology.get_data_parallel_group() if ranks > degree else None
        return cls(topology.get_sharding_parallel_group(), replicas)


# WAS-MODULE-DOC Every rank holds everything. The stages extend this.


class DataParallel:
    """Every rank calls its methods together. It fills the empty model that it is given."""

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
        # This moves the master weights that Paddle has made on a card. On the CPU, state that is
        # made after the first pass would lie scattered over what the next pass needs.
        for path in self.parameters if runtime.offload or runtime.device == "cpu" else ():
            self.optimizer_state(path)

    def _wrap(self, loader: WeightLoader) -> None:
        loader.fill_all()
        # This averages during the backward pass, but knows nothing of master gradients.
        if self.groups.replicas and not self.runtime.master_grad:
            for parameter in self.model.parameters():
                parameter.no_sync = parameter.stop_gradient  # Each rank has read those itself.
            self.wrapped = paddle.DataParallel(self.model)
            self.adamw.gate.replicas = None

    def passing(self, *, is_last: bool) -> Any:
        """The context for one batch's forward and backward pass."""
        waits = isinstance(self.wrapped, paddle.DataParallel) and not is_last
        return self.wrapped.no_sync() if waits else contextlib.nullcontext()

    def update(self) -> None:
        self.optimizer.step()
        self.optimizer.clear_grad(set_to_zero=False)

    def close(self) -> None:
        """Paddle's hooks tie all this into cycles that Python cannot see, and so never frees."""
        for parameter in self.model.parameters():
            parameter.clear_gradient(False)
            parameter._clear_data()
            vars(parameter).clear()
        holders: list[Any] = [self.wrapped, self.optimizer, self.adamw]
        for holder in holders:
            if holder is not self.model:
                vars(holder).clear()

    def weight(self, path: str) -> Tensor:
        """This rank's part of a trained weight."""
        return self.parameters[path]

    def optimizer_state(self, path: str) -> dict[str, Tensor]:
        """This rank's part of a weight's state, by kind. Empty if it has none."""
        return self.adamw.state_of(self.parameters[path])

    def whole_weight(self, path: str) -> NDArray[Any]:
        return to_array(self.parameters[path])

    def whole_state(self, path: str, kind: str, shape: list[int]) -> NDArray[Any]:
        return to_array(self.optimizer_state(path)[kind])

    def own_part(self, path: str, whole: NDArray[Any]) -> NDArray[Any]:
        """Of values that are shaped as the weight is."""
        return whole

    def whole_weights(self) -> Arrays:
        return ((path, self.whole_weight(path)) for path in self.parameters)


def _give_master_gradients(model: Model) -> None:
    """Have gradients add up in float32. Paddle would hook frozen weights too, which fails."""
    for parameter in model.parameters():
        if parameter.stop_gradient:
            parameter.main_grad = None
    mix_precision_utils.MixPrecisionLayer(model, "bfloat16")  # It only checks the type's name.


class ShardedOptimizer(DataParallel):
    """What stages 1 and 2 have in common: each weight's optimizer state is whole on one rank."""

    #: A parameter's generated name -> its owner's place in the group.
    _owners: dict[str, int]

    def optimizer_state(self, path: str) -> dict[str, Tensor]:
        is_mine = self._owners[self.parameters[path].name] == self.groups.shards.rank
        return super().optimizer_state(path) if is_mine else {}

    def whole_state(self, path: str, kind: str, shape: list[int]) -> NDArray[Any]:
        own, group = self.optimizer_state(path), self.groups.shards
        values = paddle.to_tensor(to_array(own[kind])) if own else paddle.zeros(shape, "float32")
        owner = group.ranks[self._owners[self.parameters[path].name]]
        paddle.distributed.broadcast(values, owner, group)
        return to_array(values)


class Stage1(ShardedOptimizer):
    """Stage 1: ranks divide the optimizer's state."""

    def _wrap(self, loader: WeightLoader) -> None:
        loader.fill_all()
        self._topology = fleet.get_hybrid_communicate_group()
        self.optimizer = DygraphShardingOptimizer(self.adamw, self._topology)
        self._owners = self.optimizer._param2rank

    def update(self) -> None:
        self.optimizer.reduce_gradients(list(self.parameters.values()), self._topology)
        super().update()


class Stage2(ShardedOptimizer):
    """Stage 2: ranks divide the gradients too. Each goes to its owner as soon as it is made."""

    def _wrap(self, loader: WeightLoader) -> None:
        loader.fill_all()
        where = {"group": self.groups.shards, "device": self.runtime.kind}
        # Paddle gives each in turn to the emptiest rank, so a large one must not come last.
        weights = sorted(self.parameters.values(), key=lambda weight: -int(weight.size))
        self.optimizer = GroupShardedOptimizerStage2(
            weights, self.optimizer, pretrain_sync_models=False, **where
        )
        self.wrapped = GroupShardedStage2(
            self.model, self.optimizer, buffer_max_size=STAGE_2_BUCKET, **where
        )
        self._owners = self.optimizer.param2rank

    def update(self) -> None:
        self.optimizer.step()
        self.optimizer.clear_grad()
