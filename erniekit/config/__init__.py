"""Load YAML into frozen, validated settings. Imports no Paddle."""

from erniekit.config.arguments import DataArguments, FinetuningArguments, ModelArguments
from erniekit.config.config import Config
from erniekit.config.loader import load_config

__all__ = ["Config", "DataArguments", "FinetuningArguments", "ModelArguments", "load_config"]
