"""`SequenceClassifier` and `predict` on a score head, and what refuses such a model."""

import json
import shutil

import numpy as np
import pytest
import safetensors.numpy
from peer import cases, head_cases
from peer.head_cases import CLASSES, ENDS_IN_PAD, PAIRS, TEXTS, write_classifier
from support import tiny
from support.rows import chat

from erniekit import ConfigError, Engine
from erniekit.commands import predict_job
from erniekit.config.runtime import Runtime
from erniekit.data.formats.conversation import Conversation, alternating
from erniekit.inference import classifier
from erniekit.inference.classifier import SequenceClassifier


@pytest.fixture
def reward_model(tmp_path):
    return write_classifier(tmp_path / "reward")


@pytest.fixture
def predict(cli, tmp_path):
    def run(model, file, *words):
        output = tmp_path / "predicted.jsonl"
        totals = json.loads(cli("predict", model, file, "-o", output, "--json", *words))
        return [json.loads(line) for line in output.read_text().splitlines()], totals

    return run


def logits(model, *turns):
    scorer = SequenceClassifier.from_path(str(model), Runtime(device="cpu"))
    scorer.load()
    return scorer.logits([Conversation(alternating(own)) for own in turns])


def test_packed_conversations_get_the_scores_that_they_get_alone(reward_model, monkeypatch):
    question = "the cat sat on one red dog " * 3
    # One is the start of another, one is there twice, and one has no answer to speak of.
    turns = [(question, "a"), ("who", "7"), (question, "a", "b", "c"), (question, ""), ("who", "7")]
    alone = np.concatenate([logits(reward_model, own) for own in turns])
    assert len({*alone.round(4).ravel()}) == 4
    np.testing.assert_allclose(logits(reward_model, *turns), alone, atol=1e-5)
    monkeypatch.setattr(classifier, "PACK_TOKENS", 1)
    np.testing.assert_allclose(logits(reward_model, *turns), alone, atol=1e-5)
    assert logits(reward_model).shape == (0, 1)


def test_a_conversation_beyond_the_context_is_scored_by_its_end(reward_model):
    scorer = SequenceClassifier.from_path(str(reward_model), Runtime(device="cpu"))
    stored = safetensors.numpy.load_file(reward_model / "model.safetensors").values()
    assert (scorer.labels, scorer.parameter_count) == (["LABEL_0"], sum(w.size for w in stored))
    scorer.load()
    scorer.max_length = 30
    turns = [("a" + "x" * 50, "yes"), ("b" + "x" * 90, "yes"), ("a" + "x" * 50, "no")]
    first, second, other = scorer.logits([Conversation(alternating(own)) for own in turns])
    assert first == pytest.approx(second, abs=1e-5) and first != pytest.approx(other, abs=1e-3)


def test_a_model_without_a_pad_token_is_scored_at_its_very_last_token(tmp_path):
    def score(name, template, **changes):
        return logits(write_classifier(tmp_path / name, template=template, **changes), ("q", "a"))

    without_pad = score("a", ENDS_IN_PAD, pad_token_id=None)
    assert without_pad == score("b", ENDS_IN_PAD, pad_token_id=0) != score("c", ENDS_IN_PAD)


def test_an_adapter_of_peft_gives_its_scores_and_is_refused_without_its_head(cli, model, tmp_path):
    adapter = shutil.copytree(head_cases.FOLDER / "adapter", tmp_path / "adapter")
    settings = json.loads((adapter / "adapter_config.json").read_text())
    settings["base_model_name_or_path"] = str(model)
    (adapter / "adapter_config.json").write_text(json.dumps(settings))
    expected = cases.golden("heads/scores")["peft's"]
    assert head_cases.predicted(adapter, "RM", tmp_path) == pytest.approx(expected, abs=1e-4)

    weights = safetensors.numpy.load_file(adapter / "adapter_model.safetensors")
    del weights["base_model.model.score.weight"]
    safetensors.numpy.save_file(weights, adapter / "adapter_model.safetensors")
    with pytest.raises(ConfigError, match=r"lacks the head, score\.weight"):
        SequenceClassifier.from_path(str(adapter), Runtime(device="cpu"))


def test_a_model_without_its_head_is_refused(cli, config, data, model, reward_model, tmp_path):
    with pytest.raises(ConfigError, match="is a language model, and has no score head"):
        SequenceClassifier.from_path(str(model), Runtime(device="cpu"))
    words = [config, "stage=RM", *(f"{s}_dataset_path={data(PAIRS)}" for s in ("train", "eval"))]
    assert "has no score head" in cli("eval", *words, exit_code=2)

    shutil.copy(model / "model.safetensors", reward_model)
    with pytest.raises(ConfigError, match=r"lack the head, score\.weight"):
        SequenceClassifier.from_path(str(reward_model), Runtime(device="cpu"))
    trained = cli("train", *words, f"model_name_or_path={reward_model}", exit_code=2)
    assert "lack the head" in trained
    several = write_classifier(tmp_path / "m", CLASSES, problem_type="multi_label_classification")
    with pytest.raises(ConfigError, match="problem_type: multi_label_classification"):
        SequenceClassifier.from_path(str(several), Runtime(device="cpu"))


def test_what_needs_tokens_refuses_a_score_head(cli, config, data, model, reward_model):
    named, pairs = f"model_name_or_path={reward_model}", data(PAIRS)
    for words in (
        ["chat", reward_model, "--prompt", "a"],
        ["serve", reward_model, "--port", "0"],
        ["compare", model, reward_model, f"eval_dataset_path={data([chat('q', 'a')])}"],
        ["eval", reward_model, f"eval_dataset_path={pairs}"],
        ["estimate", config, named],
        ["train", config, named],
        ["train", config, named, "stage=DPO", f"train_dataset_path={pairs}", "do_eval=false"],
        ["train", config, "stage=Distill", f"teacher_model_name_or_path={reward_model}"],
    ):
        assert f"{reward_model} is a reward model" in cli(*words, exit_code=2), words
    with pytest.raises(ConfigError, match="is a reward model"):
        Engine(reward_model)
    words = ["eval", reward_model, "stage=CLS", f"eval_dataset_path={data(TEXTS)}"]
    assert "Set stage: RM" in cli(*words, exit_code=2)


def test_predict_scores_answers_pairs_and_texts(cli, data, predict, reward_model, tmp_path):
    rows = [PAIRS[0], chat("q", "a"), {"text": "cat", "label": 3}, {"prompt": "unanswered"}]
    words = ["predict", reward_model, data(rows), "-o", tmp_path / "out.csv"]
    assert ".jsonl:4: " in cli(*words, exit_code=1)
    assert "no use for temperature" in cli(*words, "--temperature", "0", exit_code=2)

    (pair, answer, text, faulty), totals = predict(reward_model, data(rows), "on_error=skip")
    sides = [(PAIRS[0]["prompt"], PAIRS[0][side]) for side in ("chosen", "rejected")]
    expected = logits(reward_model, *sides, ("q", "a"), ("cat",))[:, 0]
    found = [pair["score_chosen"], pair["score_rejected"], answer["score"], text["score"]]
    assert found == pytest.approx(expected, abs=1e-5)
    assert faulty.keys() == {"prompt", "error"}
    assert totals["eval_margin"] == pytest.approx(expected[0] - expected[1], abs=1e-5)
    assert totals["eval_accuracy"] == (expected[0] > expected[1])


def test_predict_classifies_a_table_without_a_chat_template(predict, tmp_path):
    model = write_classifier(tmp_path / "model", CLASSES, None, max_position_embeddings=9)
    table = tmp_path / "rows.csv"
    table.write_text(f"text,label\nthe cat,dog\nred dog,red\nsat,\n{'x' * 50},cat\n")
    (*rows, long), totals = predict(model, table, "max_seq_len=40", "too_long=drop")
    expected = np.exp(logits(model, ("the cat",), ("red dog",), ("sat",)))
    assert [row["prediction"] for row in rows] == [CLASSES[n] for n in expected.argmax(1)]
    assert [row["confidence"] for row in rows] == pytest.approx(expected.max(1) / expected.sum(1))
    assert [row.get("reference") for row in rows] == ["dog", "red", None]
    assert long["prediction"] is None and "50 tokens" in long["error"]
    assert totals["confusion_matrix"].keys() == {"dog", "red"}


def test_predict_cuts_a_text_as_training_does_and_names_unknown_labels(cli, data, tmp_path):
    model = write_classifier(tmp_path / "model", ["1.0", "2.0"])
    rows = [{"text": "x" * 50, "label": 1}, {"text": "x" * 12, "label": "1.00"}]
    file, output = data([*rows, {"text": "x", "label": "yes"}]), tmp_path / "predicted.jsonl"
    printed = cli("predict", model, file, "-o", output, "max_seq_len=12")
    cut, short, _ = map(json.loads, output.read_text().splitlines())
    assert cut["confidence"] == pytest.approx(short["confidence"], abs=1e-6)
    assert cut["reference"] == short["reference"] == "1.0"
    assert "1 row is cut to max_seq_len (12)" in printed
    assert "1 row is no class of the model, which counts as wrong: 'yes'" in printed


def test_an_interrupted_job_scores_only_what_is_missing(
    cli, data, predict, reward_model, tmp_path, monkeypatch
):
    file = data(PAIRS)
    whole, _ = predict(reward_model, file)
    monkeypatch.setattr(predict_job, "_PROMPTS_AT_ONCE", 10)
    score, sizes = SequenceClassifier.score, []

    def interrupted_once(self, sequences):
        sizes.append(len(sequences))
        if len(sizes) == 2:
            raise KeyboardInterrupt
        return score(self, sequences)

    monkeypatch.setattr(SequenceClassifier, "score", interrupted_once)
    output = ["-o", tmp_path / "predicted.jsonl"]
    cli("predict", reward_model, file, *output, exit_code=130)
    other = tiny.write_tokenizer(write_classifier(tmp_path / "other"), ENDS_IN_PAD)
    assert "other rows, weights or settings" in cli("predict", other, file, *output, exit_code=2)
    resumed, _ = predict(reward_model, file)
    assert sizes == [10, 10, 10, 4]
    assert resumed == [pytest.approx(row, abs=1e-5) for row in whole]
