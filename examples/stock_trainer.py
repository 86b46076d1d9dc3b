"""A reader for PaddleNLP's own Llama and Trainer: python examples/stock_trainer.py [MODEL] [DATA]

Without flash attention that Llama silently ignores the mask vector, so it gets the dense mask.
"""

import json
import sys
from pathlib import Path

import paddle
from huggingface_hub import snapshot_download
from paddlenlp.trainer import Trainer, TrainingArguments
from paddlenlp.transformers import LlamaConfig, LlamaForCausalLM
from safetensors.numpy import load_file

from erniekit import SFTReader


def stock_llama(name):
    """Hugging Face weights in PaddleNLP's Llama, which holds projections transposed."""
    folder = (
        Path(name)
        if Path(name).is_dir()
        else Path(snapshot_download(name, allow_patterns=["config.json", "model.safetensors"]))
    )
    settings = json.loads((folder / "config.json").read_text())
    model = LlamaForCausalLM(LlamaConfig(**settings | {"torch_dtype": "float32"}))
    weights = {
        key.replace("model.", "llama."): (array.T if "_proj" in key else array).astype("float32")
        for key, array in load_file(folder / "model.safetensors").items()
    }
    model.set_state_dict(weights | {"lm_head.weight": weights["llama.embed_tokens.weight"]})
    return model


class Packs(paddle.io.IterableDataset):
    """The Trainer makes batches itself, so it is handed one pack at a time."""

    def __init__(self, reader):
        self.reader = reader

    def __iter__(self):
        for batch in self.reader:
            yield {key: tensor.numpy()[0] for key, tensor in batch.items()}


def main(name="HuggingFaceTB/SmolLM2-135M-Instruct", data="examples/data/tickets-train.jsonl"):
    # The Trainer also deals packs out to ranks itself, so each rank reads them all.
    reader = SFTReader(data, name, max_seq_len=512, mask="dense", rank=0, world_size=1)
    arguments = TrainingArguments(
        output_dir="output/stock",
        device=reader.device.partition(":")[0],
        per_device_train_batch_size=1,
        max_steps=len(reader),
        learning_rate=2e-4,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
    )
    trainer = Trainer(
        model=stock_llama(name),
        args=arguments,
        train_dataset=Packs(reader),
        data_collator=paddle.io.dataloader.collate.default_collate_fn,
    )
    return trainer.train().training_loss


if __name__ == "__main__":
    print(f"mean loss {main(*sys.argv[1:]):.3f}")
