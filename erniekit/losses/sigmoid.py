"""The original DPO loss, and its form with an offset (ODPO)."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from paddle import Tensor
from xxhash import xxh3_128_hexdigest

from erniekit.data.batches.stream import Batch
from erniekit.data.index.dataset import Dataset
from erniekit.errors import DataError
from erniekit.losses.preference import PreferenceLoss
from erniekit.messages import counted

#: ERNIEKit adds this to a gap, so that a tie has a logarithm.
_SMALLEST_GAP = 1e-6


class Sigmoid(PreferenceLoss):
    def pair_losses(self, lead: Tensor) -> Tensor:
        return self.smoothed(self.settings.beta * lead)

    def check(self, dataset: Dataset) -> None:
        for source in dataset.sources if self.settings.offset_alpha else ():
            values, samples = source.index.values, source.samples
            sound = values["first_piece"][values["value"] >= 0]
            if len(faulty := samples[~np.isin(samples["first_piece"], sound)]):
                raise DataError(
                    f"{source.index.files[faulty[0]['file']]}:{faulty[0]['line']}: offset_alpha "
                    "needs a gap in scores that is not negative, which is lacking in "
                    f"{counted(len(faulty), 'row')}. Give score_chosen and score_rejected, or "
                    "score_delta, without a comma that may mark thousands. Or set offset_alpha "
                    "to 0."
                )

    def scores_digest(self, dataset: Dataset) -> str | None:
        if not self.settings.offset_alpha:
            return None
        return xxh3_128_hexdigest(b"".join(s.index.values.tobytes() for s in dataset.sources))

    def offsets(self, batch: Batch) -> NDArray[Any]:
        if not self.settings.offset_alpha:
            return super().offsets(batch)
        dataset = batch.dataset
        gaps = [
            dataset.sources[source].index.value(sample - dataset.first_ids[source])
            for sample, source in np.concatenate(batch.packs)[["sample", "source"]].tolist()
        ]
        factor = self.settings.offset_alpha / self.settings.beta
        return factor * np.log(np.add(gaps, _SMALLEST_GAP))
