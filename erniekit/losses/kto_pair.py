"""KTO on pairs: each answer is measured against the mean reward of the other side.

ERNIEKit takes those means over a batch. Here they are over the step, whatever its layout.
"""

from collections.abc import Iterable

import numpy as np
from paddle import Tensor
from paddle.nn.functional import sigmoid

from erniekit.data.batches.stream import Batch
from erniekit.losses.loss import pooled
from erniekit.losses.pairs import measured, side_lengths
from erniekit.losses.preference import PreferenceLoss
from erniekit.losses.references import keys_of
from erniekit.models.model import Model


class KTOPair(PreferenceLoss):
    needs_survey = True

    def survey(self, model: Model, batches: Iterable[Batch]) -> None:
        def rewards_of(batch: Batch) -> np.ndarray:
            lengths = side_lengths(batch.forest)
            policy = measured(model, batch.forest, lengths)
            return (policy - self.references.of(keys_of(batch))) * self.weights(lengths)

        rewards, beta = pooled(map(rewards_of, batches)), self.settings.beta
        means = rewards.mean(0)
        self._levels: list[float] = means.clip(min=0).tolist()
        # Every reward moves its side's mean, and with that the losses of the whole other side.
        gaps = beta * (rewards[:, ::-1] - self._levels)
        steepness = (1 - np.tanh(gaps / 2) ** 2).mean(0) / 4
        self._slopes: list[float] = (beta * steepness * (-1, 1) * (means > 0)).tolist()

    def losses(self, chosen: Tensor, rejected: Tensor) -> Tensor:
        beta, (of_chosen, of_rejected) = self.settings.beta, self._levels
        own = sigmoid(beta * (of_rejected - chosen)) + sigmoid(beta * (rejected - of_chosen))
        sloped = self._slopes[0] * chosen + self._slopes[1] * rejected
        return 0.5 * (own + (sloped - sloped.detach()))
