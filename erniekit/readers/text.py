"""Continued pre-training."""

from erniekit.data.rows import parsers
from erniekit.readers.base import BaseReader


class TextReader(BaseReader):
    """Plain documents, split across packs where they are long, and prompt/completion rows.

    No template is used, and the model's end token closes each.
    """

    _parse_known = staticmethod(parsers.parse_document)
    _uses_template = False
