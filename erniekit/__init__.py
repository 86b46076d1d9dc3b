"""Readers that turn fine-tuning data into correct, dense batches for PaddlePaddle."""

from erniekit.config import Config, DataArguments, FinetuningArguments, ModelArguments, load_config
from erniekit.data.files.sources import Source
from erniekit.errors import ConfigError, DataError, DeviceError, ErnieKitError
from erniekit.readers import BaseReader, DPOReader, SFTReader, TextReader

__version__ = "0.1.0"

__all__ = [
    "BaseReader",
    "Config",
    "ConfigError",
    "DPOReader",
    "DataArguments",
    "DataError",
    "DeviceError",
    "ErnieKitError",
    "FinetuningArguments",
    "ModelArguments",
    "SFTReader",
    "Source",
    "TextReader",
    "load_config",
]
