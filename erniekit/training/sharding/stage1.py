"""Stage 1: ranks divide the optimizer's state."""

from paddle.distributed import fleet
from paddle.distributed.fleet.meta_optimizers.dygraph_optimizer import DygraphShardingOptimizer

from erniekit.models.store.loading import Loader
from erniekit.training.sharding.owned import Owned


class Stage1(Owned):
    def _wrap(self, loader: Loader) -> None:
        loader.fill_all()
        self._topology = fleet.get_hybrid_communicate_group()
        self.optimizer = DygraphShardingOptimizer(self.adamw, self._topology)
        self._owners = self.optimizer._param2rank

    def update(self) -> None:
        self.optimizer.reduce_gradients(list(self.parameters.values()), self._topology)
        super().update()
