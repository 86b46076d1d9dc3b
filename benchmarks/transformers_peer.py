"""Greedy answers from `transformers`. Runs in the peer venv, and prints a JSON line.

transformers_peer.py FILE MODEL PRECISION BATCH_SIZE MAX_NEW_TOKENS
"""

import json
import sys
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def main(file, name, precision, batch_size, max_new_tokens):
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(name, dtype=precision).eval()
    start = time.perf_counter()
    with open(file, encoding="utf-8") as lines:
        talks = [json.loads(line)["messages"][:-1] for line in lines]
    prompts = tokenizer.apply_chat_template(talks, add_generation_prompt=True)["input_ids"]
    # Rows of like length need the least padding.
    order, answers = sorted(range(len(prompts)), key=lambda n: len(prompts[n])), {}
    for first in range(0, len(order), batch_size):
        numbers = order[first : first + batch_size]
        batch = tokenizer.pad({"input_ids": [prompts[n] for n in numbers]}, return_tensors="pt")
        with torch.inference_mode():
            ids = model.generate(**batch, do_sample=False, max_new_tokens=max_new_tokens)
        new = ids[:, batch["input_ids"].shape[1] :]
        answers.update(zip(numbers, tokenizer.batch_decode(new, skip_special_tokens=True)))
    seconds = time.perf_counter() - start
    print(json.dumps({"seconds": seconds, "answers": [answers[n] for n in sorted(answers)]}))


if __name__ == "__main__":
    main(*sys.argv[1:4], *map(int, sys.argv[4:]))
