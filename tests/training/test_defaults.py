"""What a run chooses where its config is silent, and what it says of a config that is not."""

import json
import re
import shutil

import numpy as np
import pytest
import safetensors.numpy
import yaml
from support import tiny
from support.rows import chat, random_chats, random_judged, random_pairs
from support.running import (
    ROOT,
    assert_same_curve,
    assert_same_run,
    metrics,
    result_arrays,
    result_bytes,
    rewind,
    run_all,
)

from erniekit import SFTReader, load_config
from erniekit.training import defaults


def classes(count):
    return [{"text": f"{n} the cat", "label": "abc"[n % 3]} for n in range(count)]


@pytest.fixture
def plan(cli, model, data):
    def prepare(rows, *words):
        return json.loads(cli("prepare", data(rows), "--tokenizer", model, *words, "--json"))

    return prepare


@pytest.fixture
def job(model, data, tmp_path):
    """Says nothing of a step, the length or the rate."""
    given = {"model_name_or_path": model, "train_dataset_path": data(classes(8))}
    return [f"{key}={value}" for key, value in given.items()] + [f"output_dir={tmp_path / 'out'}"]


def settings_of(out):
    return yaml.safe_load((out / "settings.yaml").read_text())


@pytest.mark.parametrize("count", [30, 150, 600, 1500])
def test_small_data_gets_enough_steps_in_any_layout(plan, count):
    layouts = [[], ["max_seq_len=512"], ["packing=false"], ["nproc_per_node=3"]]
    plans = [plan(classes(count), *layout) for layout in layouts]
    [(steps, size)] = {(one["steps"], one["samples_per_step"]) for one in plans}
    assert 60 <= steps <= 130 and size <= 16 and not any(one["notes"] for one in plans)


@pytest.mark.parametrize(("count", "epochs"), [(3, 10), (20, 3), (64, 1), (300, 1)])
def test_long_answers_are_repeated_only_where_small_steps_are_too_few(plan, count, epochs):
    planned = plan([chat(str(n), "the cat and the dog " * 8) for n in range(count)])
    assert planned["chosen"]["num_train_epochs"] == epochs
    assert planned["steps"] >= min(30, 6 * count) and not planned["notes"]


@pytest.mark.parametrize(("epochs", "size"), [(1, 2), (2, 8)])
def test_stated_epochs_get_smaller_steps_where_they_would_have_too_few(plan, epochs, size):
    planned = plan(classes(150), f"num_train_epochs={epochs}")
    assert planned["chosen"] == {"samples_per_step": size}
    assert planned["steps"] >= 30 and not planned["notes"]


def test_large_data_fills_its_packs_for_one_epoch_on_any_ranks(plan):
    rows = [chat(str(n), "x" * (n % 50 + 1)) for n in range(4000)]
    one, three, many = (plan(rows, "max_seq_len=256", f"nproc_per_node={n}") for n in (1, 3, 16))
    assert one["pack_fill"] > 0.98 and one["chosen"] == {"num_train_epochs": 1}
    assert one["steps"] == three["steps"] == many["steps"] == -(-one["packs"] // 8) >= 64
    assert not three["notes"] and "global_batch_size=16 uses them all" in many["notes"][0]


@pytest.mark.parametrize(
    "size",
    [
        ["batch_size=1"],
        ["global_batch_size=2"],
        ["per_device_train_batch_size=1", "gradient_accumulation_steps=8", "num_train_epochs=3"],
        ["packing_size=50"],
    ],
)
def test_a_size_in_packs_holds_and_is_told_the_setting_to_use(plan, size):
    stated = plan(classes(135), *size)
    assert stated["steps"] <= 3 and stated["samples_per_step"] is None
    [remedy, promised] = re.search(
        r"too few .* Set (.*) for (\d+) steps", *stated["notes"]
    ).groups()
    fixed = plan(classes(135), *size, *remedy.split())
    assert fixed["steps"] == int(promised) >= 60 and not fixed["notes"]
    assert not plan(classes(135), *size, "max_steps=2")["notes"]


def test_the_warning_comes_before_the_first_step(cli, job):
    printed = cli("train", *job, "batch_size=1", "disable_tqdm=true")
    assert printed.index("only 1 step, of 1 pack (about 8 examples)") < printed.index("Step 1/1")


def test_the_choices_are_printed_and_make_the_same_run_when_stated(cli, job, tmp_path):
    out, again = tmp_path / "out", tmp_path / "again"
    [choices] = re.findall("Chosen by default: (.*)", cli("train", *job))
    assert {word.partition("=")[0] for word in choices.split()} == {
        *("samples_per_step", "num_train_epochs", "lora_rank"),
        *("learning_rate", "lr_scheduler_type", "warmup_steps"),
    }
    assert "Chosen" not in cli("train", *job, *choices.split(), f"output_dir={again}")
    assert result_bytes(out) == result_bytes(again)
    assert max(rate for _, rate in metrics(out, "learning_rate")) == pytest.approx(1e-3)
    assert {count for _, count in metrics(out, "samples")} == {2}


def test_the_learning_rate_depends_on_the_method_and_falls_for_a_wider_model(model):
    stream = SFTReader(random_chats(5), model)._loader

    def rate(hidden_size, *words):
        config = load_config(None, ["model_name_or_path=m", *words])
        return defaults.resolve(config, stream, hidden_size, {}).config.finetuning.learning_rate

    for stage in ("SFT", "DPO", "KTO", "PT"):
        assert rate(576, f"stage={stage}") >= 3 * rate(576, f"stage={stage}", "fine_tuning=Full")
    assert rate(576, "stage=DPO") < rate(576, "stage=VL-SFT") == rate(576) == rate(32)
    assert 1e-4 <= rate(4096) <= 3e-4 and 1e-5 <= rate(4096, "fine_tuning=Full") <= 3e-5
    assert rate(4096, "learning_rate=0") == 0


def test_a_run_keeps_its_defaults_when_they_change(cli, job, tmp_path, monkeypatch):
    words, out = ["train", *job, "save_steps=9", "save_total_limit=9"], tmp_path / "out"
    cli(*words)
    expected, steps = result_bytes(out), len(metrics(out))
    monkeypatch.setitem(defaults.METHODS, ("SFT", "LoRA"), defaults.Method(1, "cosine", 2, 1))
    assert "already finished" in cli(*words)
    assert json.loads(cli("prepare", *words[1:], "--json"))["steps"] == steps
    rewind(out, 27)
    assert "Changed" not in cli(*words) and result_bytes(out) == expected
    assert "is extended" in cli(*words, f"max_steps={steps + 1}")
    assert settings_of(out)["lora_rank"] == 16
    cli(*words, "overwrite_output_dir=true")
    assert settings_of(out)["lora_rank"] == 2


def test_a_setting_that_is_taken_out_goes_back_to_its_default(cli, job, tmp_path):
    words = ["train", *job, "max_steps=4", "save_steps=2"]
    cli(*words, "learning_rate=0.5")
    assert "other settings (learning_rate)" in cli(*words, exit_code=2)
    rewind(tmp_path / "out", 2)
    assert "changed: samples_per_step" in cli(*words, "global_batch_size=2", exit_code=1)
    assert "learning_rate (0.5 to 0.001)" in cli(*words)


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """fixtures/defaults has runs of LoRA that state no rate, rank or size, stopped after step 2.

    `constant` is from before defaults were chosen, and `chosen` has a defaults.json of version 1.
    """
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/fixtures/defaults", tmp_path / "stored"))
    tiny.write_model(tmp_path / "stored/model", hidden=8, layers=1)
    return tmp_path / "stored"


@pytest.mark.parametrize("name", ["constant", "chosen"])
@pytest.mark.parametrize("overwrites", ["overwrite_output_dir=true", "overwrite_output_dir=false"])
def test_a_stopped_run_ends_with_the_defaults_that_it_began_with(cli, stored, name, overwrites):
    words = ["train", "run.yaml", f"output_dir={name}"]
    printed = cli(*words, overwrites)
    assert f"Resuming from {name}/checkpoint-2" in printed and "Changed" not in printed
    ours, expected = (
        result_arrays(stored / name),
        safetensors.numpy.load_file(f"{name}.safetensors"),
    )
    assert ours.keys() == expected.keys()
    for key in expected:
        np.testing.assert_allclose(ours[key], expected[key], rtol=1e-3, atol=1e-6)
    assert "already finished" in cli(*words, "overwrite_output_dir=false")


@pytest.mark.parametrize("size", [[], ["global_batch_size=2"], ["batch_size=3"]])
def test_an_earlier_releases_run_keeps_the_settings_that_its_config_drops(cli, job, tmp_path, size):
    """As when a shipped config leaves to the defaults what it once stated."""
    words, out = ["train", *job, "max_steps=4", "save_steps=2"], tmp_path / "out"
    words += ["packing=false"]  # So that the packs in a step change the weights.
    schedule = ["learning_rate=0.02", "lr_scheduler_type=cosine", "warmup_steps=1"]
    cli(*words, "batch_size=1", *size, *schedule)
    expected = result_bytes(out)
    rewind(out, 2)
    (out / "defaults.json").unlink()
    assert "Changed" not in cli(*words) and result_bytes(out) == expected


def test_a_stopped_run_that_is_replaced_passes_on_no_defaults(cli, stored):
    cli("train", "run.yaml", "output_dir=constant", "seed=1", "max_steps=1")
    assert settings_of(stored / "constant")["learning_rate"] == 1e-3


@pytest.mark.slow
def test_every_stage_learns_the_same_in_any_layout_and_on_two_ranks(cli, config, data, tmp_path):
    stages = {"SFT": random_chats, "DPO": random_pairs, "KTO": random_judged}
    on_two = []
    for stage, draw in stages.items():
        words = ["train", config, f"stage={stage}", f"train_dataset_path={data(draw(12))}"]
        words += [f"eval_dataset_path={data(draw(3, 1))}", "eval_metrics=none", "max_steps=4"]
        words += ["samples_per_step=5", "adam_epsilon=1e-4"]
        cli(*words, f"output_dir={tmp_path / stage}")
        cli(*words, f"output_dir={tmp_path / stage}-unpacked", "packing=false", "batch_size=2")
        on_two.append([*words, f"output_dir={tmp_path / stage}-ranks", "packing=false"])
    run_all(on_two, 2, cwd=tmp_path)
    for stage in stages:
        assert metrics(tmp_path / stage, "samples") == [(1, 5), (2, 5), (3, 2), (4, 5)]
        for layout in ("unpacked", "ranks"):
            assert_same_run(tmp_path / stage, tmp_path / f"{stage}-{layout}")
            assert_same_curve(tmp_path / stage, tmp_path / f"{stage}-{layout}", "grad_norm", 1e-3)


def test_chosen_packs_need_not_divide_among_the_ranks(model):
    """Rule 2, for a step of 8 packs on 3 ranks."""
    rows = [chat(str(n), "x" * (n % 50 + 1)) for n in range(4000)]
    config = load_config(None, ["model_name_or_path=m"])

    def keys_by_step(ranks):
        steps = [[] for _ in range(4)]
        for rank in range(ranks):
            stream = SFTReader(rows, model, max_seq_len=256, rank=rank, world_size=ranks)._loader
            stream, done = defaults.resolve_size(config, stream, {}).loader, 0
            for batch in stream.batches(stream.position):
                steps[done] += [piece[0].tokens.tobytes() for pack in batch.packs for piece in pack]
                if (done := done + (not batch.position.packs_into_step)) == len(steps):
                    break
        return list(map(sorted, steps))

    assert keys_by_step(1) == keys_by_step(3)


def test_prepare_does_not_keep_the_choices_of_a_trial_on_fewer_rows(cli, model, data, tmp_path):
    rows = data([{"prompt": f"q{n}", "completion": "ab"[n % 2]} for n in range(60)])
    words = [f"model_name_or_path={model}", f"train_dataset_path={rows}", "device=cpu"]
    words.append(f"output_dir={tmp_path / 'trial'}")
    steps = json.loads(cli("prepare", *words, "--json"))["steps"]
    cli("train", *words, "max_steps=1", "max_samples=12")
    assert json.loads(cli("prepare", *words, "--json"))["steps"] == steps
