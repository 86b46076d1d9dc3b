"""YAML in, frozen and validated settings out. Imports no Paddle."""

from erniekit.config.arguments import Config, DataArguments, FinetuningArguments, ModelArguments
from erniekit.config.loading import load_config

__all__ = ["Config", "DataArguments", "FinetuningArguments", "ModelArguments", "load_config"]
