"""Stage 2: ranks divide the gradients too. Each goes to its owner as soon as it is made."""

from paddle.distributed.fleet.meta_parallel.sharding.group_sharded_optimizer_stage2 import (
    GroupShardedOptimizerStage2,
)
from paddle.distributed.fleet.meta_parallel.sharding.group_sharded_stage2 import GroupShardedStage2

from erniekit.models.store.loading import Loader
from erniekit.runtime import STAGE_2_BUCKET
from erniekit.training.sharding.owned import Owned


class Stage2(Owned):
    def _wrap(self, loader: Loader) -> None:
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
