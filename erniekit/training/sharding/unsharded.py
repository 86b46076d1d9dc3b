"""Every rank holds everything. The stages extend this."""

import contextlib
from typing import Any

import paddle
from numpy.typing import NDArray
from paddle import Tensor
from paddle.distributed.fleet.utils import mix_precision_utils

from erniekit.models.model import Model
from erniekit.models.store.arrays import Arrays
from erniekit.models.store.loading import Loader
from erniekit.models.store.tensors import to_array
from erniekit.runtime import Runtime
from erniekit.training.optimizer import AdamW
from erniekit.training.sharding.groups import Groups


class Unsharded:
    """Every rank calls its methods together. It fills the empty model that it is given."""

    def __init__(
        self, model: Model, loader: Loader, adamw: AdamW, runtime: Runtime, groups: Groups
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

    def _wrap(self, loader: Loader) -> None:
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
