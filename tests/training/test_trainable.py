"""Which weights learn: whole modules, frozen ones, and single tokens' rows."""

import json
import shutil

import numpy as np
import pytest
import safetensors.numpy
from support import images, tiny
from support.models import load, sequence
from support.rows import chat, trained_texts
from support.running import metrics, result_arrays, result_bytes, rewind

from erniekit import SFTReader
from erniekit.checkpoint.loading import assign
from erniekit.models.trainable import EmbeddingSpec, TrainableSpec

NEW = "new_special_tokens=<plan>,</plan>"
PLANNED = [chat(f"{n}?", "<plan>cat</plan>") for n in range(8)]


def changed(base, folder):
    old, new = (safetensors.numpy.load_file(f / "model.safetensors") for f in (base, folder))
    return {name for name in new if not np.array_equal(old[name], new[name])}


@pytest.mark.parametrize(
    ("settings", "is_trained"),
    [
        (["freeze_modules=embed_tokens,layers.0-1,mlp"], lambda n: "2.mlp" not in n and ".2." in n),
        (["freeze_modules=layers", "modules_to_save=layers.1"], lambda n: ".1." in n or "emb" in n),
        (["fine_tuning=LoRA", "freeze_modules=layers.0-1"], lambda n: ".2." in n and "proj" in n),
        (
            ["fine_tuning=LoRA", "lora_target_modules=q_proj", "modules_to_save=lm_head,1.mlp"],
            lambda name: any(part in name for part in ("q_proj", "embed", "1.mlp")),
        ),
    ],
)
def test_only_the_chosen_weights_change(cli, config, tmp_path, settings, is_trained):
    base, out = tiny.write_model(tmp_path / "base", layers=3), tmp_path / "out"
    words = [config, f"model_name_or_path={base}", *settings, "weight_decay=0.1", "recompute=true"]
    cli("train", *words, "save_steps=4")
    cli("export", out)
    expected = {n for n in safetensors.numpy.load_file(base / "model.safetensors") if is_trained(n)}
    expected |= set() if "fine_tuning=LoRA" in settings else {"model.norm.weight"}
    assert changed(base, out / "export") == expected
    whole = shutil.copytree(out, tmp_path / "whole")
    rewind(out, 4)
    assert "Resuming" in cli("train", *words)
    assert result_bytes(out) == result_bytes(whole)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["modules_to_save=embed_token"], "Did you mean"),
        (["freeze_modules=layers.7-9"], "No module is named 'layers.7-9'"),
        (["freeze_modules=model"], "No layer is left to train"),
        (["fine_tuning=LoRA", "modules_to_save=layers"], "No layer is left to adapt"),
        (["fine_tuning=LoRA", "freeze_modules=mlp", "lora_target_modules=up_proj"], "freezes"),
        ([NEW, "freeze_modules=lm_head"], "new_special_tokens need"),
        (["new_special_tokens=a"], "would change how plain text is read"),
    ],
)
def test_contradictory_choices_of_trained_weights_are_refused(cli, config, settings, message):
    assert message in cli("train", config, *settings, exit_code=2)


@pytest.mark.parametrize("has_head", [False, True])
def test_rows_get_the_gradient_of_the_whole_table(tmp_path, has_head):
    base, ids = tiny.write_model(tmp_path, has_head=has_head), (3, 4, 9, 200)
    whole, apart, text = load(base), load(base), [3, 9, 9, 17, 4, 3, 50]
    rows = dict.fromkeys(whole.tables(), ids)
    TrainableSpec(
        embeddings=EmbeddingSpec.from_config(whole.config), adapters={}, trainable_tokens=rows
    ).apply(apart)
    weights, trained = dict(whole.named_parameters()), apart.trained_parameters()
    for path in rows:
        table = weights[f"{path}.weight"].numpy()
        table[list(ids)] += 0.3
        assign(weights[f"{path}.weight"], table)
        assign(trained[f"{path}.rows"], table[list(ids)])
    losses = [model(sequence(model, text)).square().sum() for model in (whole, apart)]
    assert float(losses[0]) == float(losses[1])
    sum(losses).backward()
    for path in rows:
        expected = weights[f"{path}.weight"].grad.numpy()[list(ids)]
        np.testing.assert_allclose(
            trained[f"{path}.rows"].grad.numpy(), expected, rtol=1e-4, atol=1e-4
        )


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    ("tuning", "has_head", "vocabulary"),
    [("LoRA", True, 292), ("LoRA", False, 293), ("LoRA", True, 320), ("Full", False, 292)],
)
def test_new_tokens_are_learned_and_exported(
    cli, config, data, tmp_path, tuning, has_head, vocabulary
):
    base = tiny.write_model(tmp_path / "base", has_head=has_head, vocabulary=vocabulary)
    words = [config, f"model_name_or_path={base}", f"train_dataset_path={(rows := data(PLANNED))}"]
    words += [NEW, f"fine_tuning={tuning}", "learning_rate=2e-2", "max_steps=40", "do_eval=false"]
    cli("eval", *words, f"eval_dataset_path={rows}")
    cli("chat", *words, "--prompt", "<plan></plan>", "--max-new-tokens", 1)
    cli("train", *words, "save_steps=30")
    cli("export", out := tmp_path / "out")
    tokenizer = tiny.load_tokenizer(out / "export")
    assert tokenizer.encode("<plan></plan>").ids == [292, 293]
    settings = json.loads((out / "export/config.json").read_text())
    assert settings["vocab_size"] == max(vocabulary, 294)
    for target in (out, out / "last-step", out / "export"):
        said = cli("chat", target, "--prompt", "3?", "--max-new-tokens", 9)
        assert "<plan>cat</plan>" in said.splitlines()
    # Later runs and readers know them without being told again.
    labels = next(iter(SFTReader(rows, out / "export")))["labels"].numpy()
    assert (labels == 292).sum() == len(PLANNED)
    whole = shutil.copytree(out, tmp_path / "whole")
    rewind(out, 30)
    assert "new_special_tokens" in cli("train", *words, "new_special_tokens=<plan>", exit_code=2)
    assert "Resuming" in cli("train", *words)
    assert result_bytes(out) == result_bytes(whole)


def test_a_new_token_that_parts_turns_stays_text_in_a_row(tmp_path, data):
    base = tiny.write_tokenizer(tmp_path, tiny.CHATML.replace("<|im_end|>", "<|over|>"))
    reader = SFTReader(data([chat("q", "a<|over|>b")]), base, new_special_tokens=["<|over|>"])
    labels = [label for label in next(iter(reader))["labels"][0].tolist() if label != -100]
    assert labels.index(292) == len(labels) - 1
    assert trained_texts(reader, tiny.load_tokenizer(base)) == ["a<|over|>b"]


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("family", images.KINDS)
def test_a_vision_model_takes_new_tokens(cli, config, data, tmp_path, family):
    base, out = images.write_model(tmp_path / "base", family), tmp_path / "out"
    many = [f"<t{number}>" for number in range(120)]
    rows = data([images.about(images.draw_files(tmp_path, 1), "<image>?", many[-1])])
    words = [
        f"model_name_or_path={base}",
        f"train_dataset_path={rows}",
        f"eval_dataset_path={rows}",
    ]
    cli("train", config, *words, "fine_tuning=LoRA", f"new_special_tokens={','.join(many)}")
    cli("export", out)
    assert load(out / "export").config.vocab_size > load(base).config.vocab_size
    for target in (out / "export", out / "last-step"):
        result = json.loads(cli("eval", target, words[-1], "--json"))
        assert result["eval_loss"] == pytest.approx(metrics(out, "eval_loss")[-1][1], abs=1e-4)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("has_head", [False, True])
def test_lora_teaches_a_base_model_to_stop(cli, config, data, tmp_path, has_head):
    base, out = tiny.write_model(tmp_path / "base", has_head=has_head), tmp_path / "out"
    words = [config, f"model_name_or_path={base}", "fine_tuning=LoRA", "learning_rate=1e-2"]
    words += ["batch_size=1", "max_new_tokens=8"]
    words += [f"train_dataset_path={data([chat(f'{n}?', 'Yes.') for n in range(9)])}"]
    assert "never learned" not in cli("train", *words, f"output_dir={tmp_path}/sound")

    weights = safetensors.numpy.load_file(base / "model.safetensors")
    head = weights["lm_head.weight" if has_head else "model.embed_tokens.weight"]
    head[291:] = head[291] + np.random.RandomState(0).normal(0, 1e-4, head[291:].shape)
    safetensors.numpy.save_file(weights, base / "model.safetensors")
    assert "has never learned <|im_end|>" in cli("train", *words, "max_steps=60", "do_eval=false")
    [rows] = {len(array) for name, array in result_arrays(out).items() if "token" in name}
    result = json.loads(cli("eval", out, words[-1].replace("train", "eval", 1), "--json"))
    assert rows == 1 and result["eval_token_accuracy"] == 1
    assert "Yes." in cli("chat", out, "--prompt", "3?", "--temperature", 0).splitlines()
    frozen = ["freeze_modules=lm_head", f"output_dir={tmp_path}/frozen"]
    assert "It may never stop" in cli("train", *words, *frozen)
