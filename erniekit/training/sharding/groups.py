"""Which ranks divide one copy of the training state, and which hold the same part of it."""

import logging
from typing import Any, NamedTuple

import paddle
from paddle.distributed import fleet
from paddle.distributed.fleet.utils import log_util

from erniekit import distributed


class Groups(NamedTuple):
    """Paddle's groups that this rank is in. None stands for this rank alone."""

    shards: Any = None
    replicas: Any = None

    @classmethod
    def join(cls, degree: int) -> "Groups":
        """Every rank calls this. `degree` ranks make a group of shards."""
        ranks = distributed.world_size()
        if degree == 1:
            return cls(replicas=paddle.distributed.get_group() if ranks > 1 else None)
        log_util.set_log_level(logging.ERROR)
        strategy = fleet.DistributedStrategy()
        strategy.hybrid_configs = {"dp_degree": ranks // degree, "sharding_degree": degree}
        fleet.init(is_collective=True, strategy=strategy, log_level=logging.ERROR)
        topology = fleet.get_hybrid_communicate_group()
        replicas = topology.get_data_parallel_group() if ranks > degree else None
        return cls(topology.get_sharding_parallel_group(), replicas)
