"""The readers. They import Paddle only when one is constructed."""

from erniekit.readers.base import BaseReader
from erniekit.readers.dpo import DPOReader
from erniekit.readers.kto import KTOReader
from erniekit.readers.sft import SFTReader
from erniekit.readers.text import TextReader
from erniekit.readers.vision import VisionSFTReader

__all__ = ["BaseReader", "DPOReader", "KTOReader", "SFTReader", "TextReader", "VisionSFTReader"]
