"""What stages 1 and 2 have in common: each weight's optimizer state is whole on one rank."""

from typing import Any

import paddle
from numpy.typing import NDArray
from paddle import Tensor

from erniekit.models.store.tensors import to_array
from erniekit.training.sharding.unsharded import Unsharded


class Owned(Unsharded):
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
