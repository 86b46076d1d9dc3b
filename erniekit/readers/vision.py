"""Supervised fine-tuning on pictures and text."""

from typing_extensions import Unpack

from erniekit.data.rows import parsers
from erniekit.data.samples.task import Task
from erniekit.readers.base import BaseReader
from erniekit.readers.options import ReaderOptions, Sources, TokenizerLike, shows_options


class VisionSFTReader(BaseReader):
    """Conversations with pictures or without. `tokenizer` is a vision model's name or folder.

    A batch with pictures adds `pixel_values`, and `image_grid_thw` where the model has that.
    """

    _row_task = Task(
        name="parse_vision", parse=parsers.parse_conversation, reads_pictures=True, needs_tower=True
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
