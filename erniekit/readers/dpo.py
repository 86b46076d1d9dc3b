"""Preference tuning."""

from typing_extensions import Unpack

from erniekit.data.rows import parsers
from erniekit.data.samples.task import Task
from erniekit.readers.base import BaseReader
from erniekit.readers.options import ReaderOptions, Sources, TokenizerLike, shows_options


class DPOReader(BaseReader):
    """Pairs of a chosen and a rejected answer, in one pack behind one copy of their prompt.

    A batch adds `pair_ids` (the pair's number in the batch) and `side_ids` (0 for chosen, 1 for
    rejected). Both are -1 where there is no label. For a vision model, prompts may have pictures.
    """

    _row_task = Task(
        name="parse_preference",
        parse=parsers.parse_preference,
        reads_pictures=True,
        verdicts=("chosen", "rejected"),
        batch_keys={"pair_ids": "piece_ids", "side_ids": "sides"},
    )

    @shows_options
    def __init__(
        self,
        sources: Sources,
        tokenizer: TokenizerLike,
        *,
        device: str = "auto",
        **options: Unpack[ReaderOptions],
    ) -> None:
        super().__init__(sources, tokenizer, device=device, **options)
