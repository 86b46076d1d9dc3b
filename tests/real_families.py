"""Published weights against `transformers`, which needs 16 GB: make test-families"""

import json

import pytest
from peer import cases
from peer.renew import ask
from support.running import run


@pytest.mark.parametrize("name", ["allenai/OLMo-2-0425-1B-Instruct", "HuggingFaceTB/SmolLM3-3B"])
def test_the_loss_and_a_greedy_answer_are_those_of_transformers(name, data, tmp_path):
    rows = cases.held_out_tickets()[:3]
    file = data([{"messages": messages} for messages in rows])
    words = [name, "device=cpu", "compute_type=fp32"]
    printed = run("eval", *words, f"eval_dataset_path={file}", "eval_metrics=none", "--json")
    ours = json.loads(printed.splitlines()[-1])["eval_loss"]
    answer = run("chat", *words, "--prompt", cases.REAL_QUESTION, "--max-new-tokens", 8)

    request = {"name": name, "question": cases.REAL_QUESTION, "rows": rows, "length": 8}
    theirs = ask("real_model", tmp_path / "peer", **request)
    print(f"Loss {ours:.6f}, and {theirs['loss']:.6f} in transformers.")
    assert ours == pytest.approx(theirs["loss"], abs=1e-3)
    assert theirs["answer"].strip() in answer
