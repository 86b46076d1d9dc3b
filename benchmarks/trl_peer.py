"""TRL's side of the benchmarks. Runs in the peer venv, and prints one JSON object last."""

import argparse
import json
import os
import runpy
import tempfile
import time
from pathlib import Path
from unittest import mock

import datasets
import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoProcessor,
    AutoTokenizer,
    TrainerCallback,
)
from trl import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer


def prepare(options, scratch):
    """Time JSONL to packs. The model is a stand-in: only the trainer's data work is measured."""
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_config(
        AutoConfig.from_pretrained(options.model, num_hidden_layers=1)
    )
    settings = SFTConfig(
        output_dir=scratch,
        use_cpu=True,
        bf16=False,
        packing=True,
        max_length=options.max_seq_len,
        assistant_only_loss=True,
        dataset_num_proc=2,
        report_to=[],
    )
    start = time.perf_counter()
    rows = datasets.load_dataset("json", data_files=options.data, split="train", cache_dir=scratch)
    trainer = SFTTrainer(model, settings, train_dataset=rows, processing_class=tokenizer)
    seconds = time.perf_counter() - start
    return {"rows_per_second": len(rows) / seconds, "packs": len(trainer.train_dataset)}


def tokenised(path, tokenizer):
    """One-answer rows, with exactly erniekit's trained tokens: the answer and its end token."""
    rows = []
    with open(path, encoding="utf-8") as lines:
        for messages in (json.loads(line)["messages"] for line in lines):
            prompt = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True)
            context = prompt["input_ids"]
            answer = tokenizer.encode(messages[-1]["content"] + tokenizer.eos_token)
            rows.append({"input_ids": context + answer, "labels": [-100] * len(context) + answer})
    return datasets.Dataset.from_list(rows)


class StepClock(TrainerCallback):
    def __init__(self):
        self.seconds = []

    def on_step_begin(self, *_, **__):
        self.start = time.perf_counter()

    def on_step_end(self, *_, **__):
        self.seconds.append(time.perf_counter() - self.start)


def train(options, scratch):
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    rows = tokenised(options.data, tokenizer)
    held_out = tokenised(options.eval_data, tokenizer) if options.eval_data else None
    settings = {
        "output_dir": scratch,
        "use_cpu": True,
        "bf16": options.precision == "bfloat16",
        "per_device_train_batch_size": options.batch_size,
        "per_device_eval_batch_size": 1,
        "gradient_accumulation_steps": options.rows_per_step // options.batch_size,
        "gradient_checkpointing": False,
        "optim": "adamw_torch_fused",
        "learning_rate": options.learning_rate,
        "num_train_epochs": 1,
        "max_length": options.max_seq_len,
        "save_strategy": "no",
        "disable_tqdm": True,
        "report_to": [],
    }
    if options.batch_size > 1:  # Rows of like length need the least padding.
        settings["train_sampling_strategy"] = "group_by_length"
    loading, adapter = {"dtype": torch.float32}, None
    if options.lora_rank:
        import peft

        # Frozen weights need no float32 copy. TRL would add the config's balance loss.
        loading = {"dtype": options.precision, "experts_implementation": options.experts}
        settings |= {"router_aux_loss_coef": 0.0}
        rank, modules = options.lora_rank, options.lora_modules
        adapter = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=modules)
    model = AutoModelForCausalLM.from_pretrained(options.model, **loading)
    trainer = SFTTrainer(
        model,
        SFTConfig(**settings | json.loads(options.settings)),
        peft_config=adapter,
        train_dataset=rows,
        processing_class=tokenizer,
        callbacks=[clock := StepClock()],
    )
    trainer.train()
    loss = held_out_loss(model, held_out) if held_out else None
    return {"rows_per_second": len(rows) / sum(clock.seconds), "loss": loss}


def imaged(path):
    """One-answer rows with one image each, which stands first."""
    rows = []
    for row in map(json.loads, Path(path).read_text().splitlines()):
        question, answer = (
            message["content"].replace("<image>", "") for message in row["messages"]
        )
        parts = [{"type": "image", "text": None}, {"type": "text", "text": question}]
        rows.append(
            {
                "prompt": [{"role": "user", "content": parts}],
                "completion": [
                    {"role": "assistant", "content": [{"type": "text", "text": answer}]}
                ],
                "images": [str(Path(path).parent / row["images"][0])],
            }
        )
    return datasets.Dataset.from_list(rows).cast_column("images", datasets.List(datasets.Image()))


def vision(options, scratch):
    """LoRA on the decoder's attention, with one tile an image. The time includes collating."""
    import peft

    rows, batch = imaged(options.data), options.batch_size
    settings = SFTConfig(
        output_dir=scratch,
        use_cpu=True,
        bf16=options.precision == "bfloat16",
        per_device_train_batch_size=batch,
        gradient_accumulation_steps=options.rows_per_step // batch,
        gradient_checkpointing=False,
        optim="adamw_torch_fused",
        num_train_epochs=1,
        max_length=None,
        save_strategy="no",
        disable_tqdm=True,
        report_to=[],
    )
    trainer = SFTTrainer(
        AutoModelForImageTextToText.from_pretrained(options.model, dtype=torch.float32),
        settings,
        train_dataset=rows,
        processing_class=AutoProcessor.from_pretrained(options.model, size={"longest_edge": 512}),
        peft_config=peft.LoraConfig(
            r=8, lora_alpha=16, target_modules=r".*text_model.*[qkvo]_proj"
        ),
    )
    trainable = sum(p.numel() for p in trainer.model.parameters() if p.requires_grad)
    seconds = trainer.train().metrics["train_runtime"]
    return {"rows_per_second": len(rows) / seconds, "parameters": trainable}


def grpo(options, scratch):
    """Full tuning. A step's time includes its sampling, and `batch_size` counts completions."""
    file, _, name = options.reward.rpartition(":")
    rows = datasets.load_dataset("json", data_files=options.data, split="train", cache_dir=scratch)
    settings = {
        "output_dir": scratch,
        "use_cpu": True,
        "bf16": options.precision == "bfloat16",
        "per_device_train_batch_size": options.batch_size,
        "gradient_accumulation_steps": options.rows_per_step // options.batch_size,
        "activation_checkpointing": False,
        # By default, prompts and completions are each padded to a multiple of 128 tokens.
        "pad_to_multiple_of": None,
        "optim": "adamw_torch_fused",
        "learning_rate": options.learning_rate,
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
        "report_to": [],
    }
    trainer = GRPOTrainer(
        AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32),
        runpy.run_path(file)[name],
        GRPOConfig(**settings | json.loads(options.settings)),
        train_dataset=rows,
        processing_class=AutoTokenizer.from_pretrained(options.model),
        callbacks=[clock := StepClock()],
    )
    # Its head then skips the prompts' positions, as it does by itself only on a GPU.
    with mock.patch("trl.trainer.utils._use_triton", return_value=True):
        trainer.train()
    logged = trainer.state.log_history
    return {"steps": [line | {"seconds": seconds} for line, seconds in zip(logged, clock.seconds)]}


@torch.no_grad()
def held_out_loss(model, rows):
    """The mean over all trained tokens. TRL's own figure is a mean of means."""
    total = count = 0
    for row in rows:
        ids, labels = torch.tensor([row["input_ids"]]), torch.tensor(row["labels"][1:])
        logits = model.lm_head(model.model(ids).last_hidden_state[0, :-1][labels != -100])
        targets = labels[labels != -100]
        total += torch.nn.functional.cross_entropy(logits.float(), targets, reduction="sum").item()
        count += len(targets)
    return total / count


def write_random(options, scratch):
    """Write a model whose config is `settings` to the folder `data`, with `model`'s tokenizer."""
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    config = AutoConfig.for_model(
        eos_token_id=tokenizer.eos_token_id, **json.loads(options.settings)
    )
    model = AutoModelForCausalLM.from_config(config).to(torch.bfloat16)
    model.save_pretrained(options.data)
    tokenizer.save_pretrained(options.data)
    return {"parameters": model.num_parameters()}


JOBS = {"prepare": prepare, "train": train, "vision": vision, "grpo": grpo, "random": write_random}


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("data")
    parser.add_argument("--model", required=True)
    parser.add_argument("--max-seq-len", type=int, default=2048)
    parser.add_argument("--precision", choices=("float32", "bfloat16"), default="float32")
    parser.add_argument("--rows-per-step", type=int, default=8)
    parser.add_argument("--batch-size", type=int, default=1)
    parser.add_argument("--lora-rank", type=int, help="default: full fine-tuning")
    parser.add_argument("--lora-modules", default="all-linear", help="or a regular expression")
    parser.add_argument("--experts", default="eager", help="a way to compute them, under LoRA")
    parser.add_argument("--learning-rate", type=float, default=5e-5)
    parser.add_argument("--eval-data")
    parser.add_argument("--reward", help="file.py:function")
    parser.add_argument("--settings", default="{}", help="JSON that replaces TRL's arguments")
    options = parser.parse_args()
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(JOBS[options.job](options, scratch)))


if __name__ == "__main__":
    main()
