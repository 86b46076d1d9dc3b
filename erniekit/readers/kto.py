"""Learning from thumbs up and down."""

from typing_extensions import Unpack

from erniekit.data.rows import parsers
from erniekit.data.samples.task import Task
from erniekit.readers.base import BaseReader
from erniekit.readers.options import ReaderOptions, Sources, TokenizerLike, shows_options


class KTOReader(BaseReader):
    """Conversations with a `label`: true if the last answer is good, and false if it is bad.

    A batch adds `row_ids` (the row's number in the batch) and `side_ids` (0 for good, 1 for bad).
    Both are -1 where there is no label. For a vision model, prompts may have pictures.
    """

    _row_task = Task(
        name="parse_judged",
        parse=parsers.parse_judged,
        reads_pictures=True,
        verdicts=("good", "bad"),
        batch_keys={"row_ids": "piece_ids", "side_ids": "sides"},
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
