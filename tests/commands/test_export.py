"""An export is for strangers: it tells them nothing private, and works in their servers."""

import json
import shutil

import pytest
from support import images, tiny
from support.pupil import TOOL
from support.rows import chat, contents
from tokenizers.processors import TemplateProcessing

from erniekit import ConfigError, VisionSFTReader, commands


def files_with(text, folder):
    return sorted(file.name for file in folder.iterdir() if text.encode() in file.read_bytes())


def read(file):
    return json.loads(file.read_text())


def update(file, **settings):
    file.write_text(json.dumps(read(file) | settings))


def test_an_export_has_no_text_of_the_data_and_no_path(
    cli, config, model, data, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    base = shutil.copytree(model, tmp_path / "clients/base")
    update(base / "config.json", _name_or_path=str(base), merged=["~/clients", {"a": "../clients"}])
    update(base / "tokenizer_config.json", tokenizer_file="clients/base/tokenizer.json")
    (tmp_path / "clients/own.py").write_text("def score(prediction, reference): return 0")
    tool = {"type": "function", "function": TOOL["function"] | {"description": "Secret tool"}}
    rows = [
        {
            "system": "Secret role",
            "tools": [tool],
            "q": f"Secret {n}",
            "a": f'{{"Secret {n % 2}": 1}}',
        }
        for n in range(4)
    ]
    words = [f"{split}_dataset_path={data(rows)}" for split in ("train", "eval")]
    words += ["columns={prompt: 'Secret {q}', completion: a}", "chat_template=chatml"]
    words += ["eval_metrics=exact_match,json_fields,clients/own.py:score", "eval_steps=1"]
    words += ["metric_for_best_model=clients/own.py:score", "model_name_or_path=clients/base"]
    cli("train", config, *words, "max_steps=1", "max_seq_len=800")
    monkeypatch.chdir(model)  # From here, the base's path looks like a hub name.

    printed = cli("export", out := tmp_path / "out", "system=null")
    assert "leaves out the training rows' tools" in printed
    for private in ("Secret", "clients", str(tmp_path)):
        assert files_with(private, out / "export") == []
    assert "`exact_match`" in (out / "export/README.md").read_text()

    assert "add system=null" in cli("export", out, "-o", default := tmp_path / "default")
    assert files_with("Secret", default) == ["erniekit.json"] and not files_with(
        "Secret tool", default
    )
    assert "Secret role" in cli("chat", default, "--prompt", "q", "--max-new-tokens", 1)
    cli("export", out, "-o", asked := tmp_path / "asked", "--include-prompts")
    assert files_with("Secret role", asked) == ["README.md", "erniekit.json"]
    assert files_with("Secret tool", asked) == ["erniekit.json"]


def test_the_setting_system_stays_out_of_the_model_card(cli, config, tmp_path):
    cli("train", config, "system=Secret", "chat_template_kwargs={role: Secret}", "max_steps=1")
    assert "add system=null" in cli("export", tmp_path / "out")
    assert files_with("Secret", tmp_path / "out/export") == ["erniekit.json"]
    cli("export", tmp_path / "out", "-o", tmp_path / "bare", "system=null", "chat_template_kwargs=")
    assert files_with("Secret", tmp_path / "bare") == []


@pytest.mark.parametrize("tuning", ["LoRA", "Full"])
def test_an_export_has_only_the_models_own_files(cli, config, tmp_path, tuning):
    base = images.write_model(tmp_path / "base", "qwen3_vl")
    (private := tmp_path / "private.json").write_text('{"access_token": "Secret"}')
    for name in ("train.json", "hub_token.txt", "upload.py", "job.yaml"):
        (base / name).write_text('"Secret"')
    for name in ("merges.txt", "generation_config.json", "linked.py"):
        (base / name).unlink(missing_ok=True)
        (base / name).symlink_to(private)
    (tmp_path / "vocab.json").write_text('{"password": "Secret"}')
    (base / "vocab.json").symlink_to(tmp_path / "vocab.json")
    (base / "modeling.py").write_text("from .layers import Block\nfrom . import linked\n")
    (base / "layers.py").touch()
    update(base / "config.json", auto_map={"AutoModel": "modeling.Model"})
    (base / "preprocessor_config.json").rename(moved := tmp_path / "processor-v2.json")
    (base / "preprocessor_config.json").symlink_to(moved)

    cli("train", config, f"model_name_or_path={base}", f"fine_tuning={tuning}", "max_steps=1")
    cli("export", tmp_path / "out")
    assert files_with("Secret", export := tmp_path / "out/export") == []
    names = {file.name for file in export.iterdir()}
    assert names >= {"modeling.py", "layers.py", "preprocessor_config.json"}


@pytest.mark.parametrize(("has_bos", "adds_bos"), [(False, True), (True, False), (True, True)])
def test_the_trained_start_and_stop_tokens_are_in_the_standard_keys(
    cli, config, tmp_path, has_bos, adds_bos
):
    base = tiny.write_model(tmp_path / "base")
    template = "{{ bos_token }}" * has_bos + tiny.CHATML
    tiny.write_tokenizer(base, template, ["<s>"], eos_token="<|endoftext|>", bos_token="<s>")
    if adds_bos:
        tokenizer = tiny.load_tokenizer(base)
        start = ("<s>", tokenizer.token_to_id("<s>"))
        tokenizer.post_processor = TemplateProcessing(single="<s> $A", special_tokens=[start])
        tokenizer.save(str(base / "tokenizer.json"))
    ids = [tiny.load_tokenizer(base).token_to_id(text) for text in ("<|im_end|>", "<|endoftext|>")]
    update(base / "config.json", eos_token_id=ids[1])
    cli("train", config, f"model_name_or_path={base}", "max_steps=1")
    cli("export", tmp_path / "out")
    settings = read((export := tmp_path / "out/export") / "tokenizer_config.json")
    assert settings["eos_token"] == "<|im_end|>"
    assert settings["add_bos_token"] == (has_bos and adds_bos)
    for name in ("config.json", "generation_config.json"):
        assert sorted(read(export / name)["eos_token_id"]) == sorted(ids)
    trained, exported = (
        json.loads(cli("eval", config, folder, "--json"))["eval_loss"]
        for folder in (tmp_path / "out", export)
    )
    assert exported == pytest.approx(trained)


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize("family", images.KINDS)
def test_the_exported_image_processor_scales_as_the_run_did(cli, data, tmp_path, family):
    base = images.write_model(tmp_path / "base", family)
    [name] = images.draw_files(tmp_path, 1, [(200, 160)])
    rows = data([chat("q", "a") | {"images": [name]}])
    cli("export", base, "-o", export := tmp_path / "export", "max_pixels=256")
    original, trained, exported = (
        contents(VisionSFTReader(rows, folder, max_seq_len=400, max_pixels=limit))
        for folder, limit in ((base, None), (base, 256), (export, None))
    )
    assert exported == trained != original


def test_export_and_evaluate_return_their_results_and_print_nothing(cli, config, tmp_path, capsys):
    with pytest.raises(ConfigError, match="no finished run"):
        commands.export(config=config)
    with pytest.raises(ConfigError, match="no finished run"):
        commands.export(config)
    cli("train", config, "fine_tuning=LoRA", "system=Secret", "max_steps=1")
    out = tmp_path / "out"
    result = commands.export(out)
    assert result.folder == out / "export" and result.model.adapter == out / "adapter"
    assert result.has_system_prompt and not result.rounds_adapter
    bare = commands.export(out, output=tmp_path / "bare", dtype="bfloat16", system=None)
    assert bare.rounds_adapter and not bare.has_system_prompt
    with pytest.raises(ConfigError, match="dtype: 'bf16'"):
        commands.export(out, dtype="bf16")

    events = []
    trained = commands.evaluate(out, device="cpu", callbacks=[events.append])
    exported = commands.evaluate(result.folder, config=config)
    assert exported.metrics["eval_loss"] == pytest.approx(trained.metrics["eval_loss"])
    assert events[-1].metrics == trained.metrics
    assert capsys.readouterr().out == ""
