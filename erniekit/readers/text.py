"""Continued pre-training."""

from typing_extensions import Unpack

from erniekit.data.rows import parsers
from erniekit.data.samples.task import Task
from erniekit.readers.base import BaseReader
from erniekit.readers.options import ReaderOptions, Sources, TokenizerLike, shows_options


class TextReader(BaseReader):
    """Plain documents, split across packs where they are long, and prompt/completion rows.

    No template is used, and the model's end token closes each.
    """

    _row_task = Task(name="parse_document", parse=parsers.parse_document, uses_template=False)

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
