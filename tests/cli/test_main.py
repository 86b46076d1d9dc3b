import io

import pytest
from support.running import run


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["trian"], "Did you mean 'train'"),
        (["train"], "Name a YAML config"),
        (["train", "missing.yaml"], "Cannot read the config"),
        (["check", "rows.jsonl"], "--tokenizer"),
        (["chat", "./no/such/folder"], "no model folder"),
    ],
)
def test_usual_mistakes(cli, words, message):
    assert message in cli(*words, exit_code=2)


def test_no_network_with_a_cold_cache(config, tmp_path):
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "hub")}
    printed = run("check", config, "model_name_or_path=some/model", exit_code=2, **offline)
    assert "could not be fetched" in printed


def test_chat_keeps_the_conversation(cli, config, model, tmp_path, monkeypatch):
    from erniekit.models import generation

    prompts, generate = [], generation.generate
    monkeypatch.setattr(
        generation,
        "generate",
        lambda d, ids, *a, **k: prompts.append(ids) or generate(d, ids, *a, **k),
    )
    monkeypatch.setattr("sys.stdin", io.StringIO("the cat\n\nthe dog\n"))
    assert f"Model: {model}, on cpu" in cli("chat", config, "--max-new-tokens", 3)
    assert len(prompts) == 2 and prompts[1][: len(prompts[0]) - 1] == prompts[0][:-1]

    cli("train", config, "fine_tuning=LoRA")
    cli("export", config)
    answers = {
        cli("chat", name, "--prompt", "the cat", "--max-new-tokens", 8).rpartition("Model: ")[0]
        for name in (config, tmp_path / "out", tmp_path / "out/adapter", tmp_path / "out/export")
    }
    assert len(answers) == 1 and answers.pop().strip()


def test_init_overwrites_nothing(cli, tmp_path):
    cli("init", tmp_path)
    (tmp_path / "configs/sft.yaml").write_text("mine")
    assert "would be overwritten" in cli("init", tmp_path, exit_code=2)
    assert (tmp_path / "configs/sft.yaml").read_text() == "mine"
