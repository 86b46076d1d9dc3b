"""The real Granite against `transformers` and `peft`, which needs 10 GB: make test-moe

ERNIEKIT_TEST_ROWS names other rows. Each needs one answer, and a system prompt, since Granite's
default prints the date.
"""

import json
import os
from pathlib import Path

import pytest
from peer import cases
from peer.renew import ask
from support.running import ROOT, metrics, peak_of

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"


def test_lora_lowers_the_loss_and_peft_loads_it(cli, data, tmp_path):
    source = Path(os.getenv("ERNIEKIT_TEST_ROWS") or ROOT / "examples/data/tickets-eval.jsonl")
    rows = list(map(json.loads, source.read_text().splitlines()[:8]))
    file, out = data(rows), tmp_path / "out"
    words = [f"model_name_or_path={MODEL}", f"train_dataset_path={file}", "device=cpu"]
    words += [f"eval_dataset_path={file}", f"output_dir={out}", "max_seq_len=1024", "max_steps=2"]
    words += ["learning_rate=3e-4", "lora_rank=2", "recompute=true", "max_new_tokens=2"]
    words += ["batch_size=1", "eval_metrics=none", "attention_dropout=0"]
    peak = peak_of("train", *words, OMP_NUM_THREADS="2")
    estimate = json.loads(cli("estimate", *words, "--json"))["peak_bytes"]
    (_, before), (_, after) = metrics(out, "eval_loss")
    print(f"Loss {before:.6f} to {after:.6f}. Peak {peak:,} bytes, and {estimate:,} by estimate.")
    assert after < 0.95 * before and peak < 5.3e9  # Its weights in float32.
    assert estimate == pytest.approx(peak, rel=0.2)

    request = {"name": MODEL, "question": cases.REAL_QUESTION}
    request["rows"] = [row["messages"] for row in rows]
    for ours, adapter in ((before, None), (after, out / "adapter")):
        theirs = ask("real_model", tmp_path / "peer", adapter=adapter, length=1, **request)
        print(theirs)
        assert theirs["tokens"] == metrics(out, "trained_tokens")[0][1]
        # Rounding can change a token's last expert.
        assert ours == pytest.approx(theirs["loss"], abs=5e-4)
