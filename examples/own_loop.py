"""A reader in a plain Paddle loop: python examples/own_loop.py [MODEL] [DATA]

The model is a toy that predicts a token from the one before it. Put yours in its place.
"""

import sys

from erniekit import SFTReader

defaults = ["HuggingFaceTB/SmolLM2-135M-Instruct", "examples/data/tickets-train.jsonl"]
tokenizer, data = sys.argv[1:] + defaults[len(sys.argv) - 1 :]

reader = SFTReader(data, tokenizer, max_seq_len=512, gradient_accumulation_steps=2)

import paddle  # noqa: E402  After the reader, which has it use every core.

model = paddle.nn.Sequential(paddle.nn.Embedding(49152, 16), paddle.nn.Linear(16, 49152))
optimizer = paddle.optimizer.AdamW(0.05, parameters=model.parameters())

for epoch in range(2):
    reader.set_epoch(epoch)
    epoch_loss = 0.0
    for batch in reader:
        logits = model(batch["input_ids"])  # The labels are already shifted.
        total = paddle.nn.functional.cross_entropy(logits, batch["labels"], reduction="sum")
        loss = total / reader.step_tokens  # The mean over the whole step, however it is split.
        loss.backward()
        epoch_loss += float(loss)
        if reader.ends_step:
            optimizer.step()
            optimizer.clear_grad()
    print(f"epoch {epoch}: loss {epoch_loss / (len(reader) / 2):.3f}")
