"""Supervised fine-tuning."""

from typing_extensions import Unpack

from erniekit.readers.base import CONVERSATIONS, BaseReader
from erniekit.readers.options import ReaderOptions, Sources, TokenizerLike, shows_options


class SFTReader(BaseReader):
    """Conversations through the model's chat template. Answers and their stop token are trained."""

    _row_task = CONVERSATIONS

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
