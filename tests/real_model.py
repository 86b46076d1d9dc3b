"""The main job on the real model, which takes minutes: make test-real"""

import json
import sys

import pytest
from peer import cases
from support import tiny
from support.running import AS_A_USER, ROOT, metrics, run

from erniekit import Engine


def test_the_main_job(tmp_path, cli):
    out, theirs = tmp_path / "out", cases.golden("real_model")
    words = ["-c", "configs/sft.yaml", "--device", "cpu", f"output_dir={out}"]
    printed = run(*words, command=[sys.executable, "tools/train.py"], cwd=ROOT, **AS_A_USER)
    is_rounded = " in bfloat16" in printed
    assert len(printed.splitlines()) <= 40 and "tokens/s" in printed and "left" in printed
    (_, before), (_, after) = metrics(out, "eval_loss")
    assert before == pytest.approx(theirs["loss"], abs=0.01 if is_rounded else 1e-4)
    assert metrics(out, "trained_tokens")[0][1] == theirs["tokens"]
    assert after < 0.024 and metrics(out, "eval_exact_match")[-1][1] > 0.79
    (_, before), (_, after) = metrics(out, "eval_json_fields")
    assert before < 0.1 and after > 0.95
    assert ["json_fields", f"{before:.4f}", f"{after:.4f}"] in map(str.split, printed.splitlines())

    _, question, ticket = (message["content"] for message in cases.held_out_tickets()[0])
    # In a process of its own, since the hub's library would stay offline for the later tests.
    said = run("chat", out, "--prompt", question, HF_HUB_OFFLINE="1")
    [answer] = [line for line in said.splitlines() if line.startswith("{")]
    assert json.loads(answer).keys() == json.loads(ticket).keys()
    assert is_rounded or f"Sample answer after: {answer}\n" in printed
    rows = ROOT / "examples/data/tickets-eval.jsonl"
    scored = json.loads(cli("predict", out, rows, "--output", tmp_path / "a.xlsx", "--json"))
    assert scored["eval_json_fields"] == pytest.approx(after, abs=0.03 * is_rounded + 1e-6)

    schema = {"type": "object", "required": list(json.loads(ticket))}
    words = ["--json-schema", json.dumps(schema), "--confidence", "--json"]
    held = json.loads(cli("predict", out, rows, "--output", tmp_path / "b.xlsx", *words))
    assert held["eval_json_fields"] == scored["eval_json_fields"]

    answer = cli("chat", tiny.REAL_MODEL, "--prompt", cases.REAL_QUESTION, "--max-new-tokens", 40)
    assert answer.startswith(theirs["answer"] + "\nModel: ")


def test_logprobs_equal_transformers():
    theirs, rows = cases.golden("real_model"), cases.held_out_tickets()
    engine = Engine(tiny.REAL_MODEL, device="cpu", compute_type="fp32")
    scored = engine.score([row[:-1] for row in rows], [row[-1]["content"] for row in rows])
    logprobs = [token.logprob for tokens in scored for token in tokens]
    assert len(logprobs) == theirs["tokens"]
    assert -sum(logprobs) / len(logprobs) == pytest.approx(theirs["loss"], abs=1e-4)
