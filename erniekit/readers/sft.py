"""Supervised fine-tuning."""

from erniekit.readers.base import BaseReader


class SFTReader(BaseReader):
    """Conversations through the model's chat template. Answers and their stop token are trained."""
