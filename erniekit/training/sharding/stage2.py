"""Stage 2: ranks divide the gradients too. Each goes to its owner as soon as it is made."""

from paddle.distributed.fleet.meta_parallel.sharding.group_sharded_optimizer_stage2 import (
    GroupShardedOptimizerStage2,
)
from paddle.distributed.fleet.meta_parallel.sharding.group_sharded_stage2 import GroupShardedStage2

from erniekit.models.store.loading import Loader
from erniekit.training.sharding.owned import Owned


class Stage2(Owned):
    def _wrap(self, loader: Loader) -> None:
        loader.fill_all()
        where = {"group": self.groups.shards, "device": self.runtime.kind}
        self.optimizer = GroupShardedOptimizerStage2(
            list(self.parameters.values()), self.optimizer, pretrain_sync_models=False, **where
        )
        self.wrapped = GroupShardedStage2(self.model, self.optimizer, **where)
        self._owners = self.optimizer.param2rank

    def update(self) -> None:
        self.optimizer.step()
        self.optimizer.clear_grad()
