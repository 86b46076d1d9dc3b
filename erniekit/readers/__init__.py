"""The readers. They import Paddle only when one is constructed."""

from erniekit.readers.base import BaseReader
from erniekit.readers.stages import DPOReader, KTOReader, SFTReader, TextReader, VisionSFTReader

__all__ = ["BaseReader", "DPOReader", "KTOReader", "SFTReader", "TextReader", "VisionSFTReader"]
