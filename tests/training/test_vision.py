"""Runs and commands on vision models."""

import json
import re

import numpy as np
import pytest
import safetensors.numpy
from support import images
from support.running import assert_same_run, metrics, result_arrays, result_bytes, rewind, run

from erniekit import ConfigError, Engine, VisionSFTReader, load_config

PARTS = {
    "freeze_vision": ".visual.blocks.",
    "freeze_aligner": "merger",
    "freeze_lm": "language_model",
}


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("frozen", ["", *PARTS, "freeze_lm freeze_vision"])
def test_frozen_parts_stay_as_they_were_and_the_others_learn(
    run_config, cli, qwen, tmp_path, frozen
):
    common = [run_config, f"freeze_config={frozen}", "max_steps=2", "save_steps=2"]
    cli("train", *common, "fine_tuning=Full")
    base, tuned = (
        safetensors.numpy.load_file(qwen / "model.safetensors"),
        result_arrays(tmp_path / "out"),
    )
    cli("train", *common, f"output_dir={tmp_path}/lora")
    for word, part in PARTS.items():
        changed = [not np.array_equal(base[name], tuned[name]) for name in base if part in name]
        assert set(changed) == {word not in frozen}
        assert any(part in name for name in result_arrays(tmp_path / "lora")) == (
            word not in frozen
        )
    for folder in ("out", "lora"):
        loss = json.loads(cli("eval", tmp_path / folder / "checkpoint-2", "--json"))["eval_loss"]
        assert loss == pytest.approx(metrics(tmp_path / folder, "eval_loss")[-1][1], abs=1e-5)


@pytest.mark.parametrize(
    ("names", "in_decoder", "in_tower"),
    [("q_proj, v_proj", 6, 0), ("*q_proj", 3, 2), ("fc1", 0, 2), ("layers.0.mlp.*", 3, 0)],
)
def test_lora_goes_on_the_layers_that_are_named(
    run_config, cli, vision_models, tmp_path, names, in_decoder, in_tower
):
    model = f"model_name_or_path={vision_models['idefics3']}"
    cli("train", run_config, model, f"lora_target_modules={names}", "max_steps=1", "do_eval=false")
    adapted = [name for name in result_arrays(tmp_path / "out") if "lora_A" in name]
    assert (sum("text_model" in name for name in adapted), len(adapted)) == (
        in_decoder,
        in_decoder + in_tower,
    )


def test_settings_that_mean_nothing_are_refused(run_config, config, cli):
    assert "Did you mean 'q_proj'" in cli(
        "train", config, "fine_tuning=LoRA", "lora_target_modules=qproj", exit_code=2
    )
    frozen = ["lora_target_modules=q_proj", "freeze_config=freeze_lm"]
    assert "that freeze_config or freeze_modules freezes" in cli(
        "train", run_config, *frozen, exit_code=2
    )
    assert "has no vision encoder" in cli(
        "train", config, "freeze_config=freeze_vision", exit_code=2
    )
    assert "not known to take images" in cli("train", config, "stage=VL-SFT", exit_code=2)
    for wrong, cause in {
        "freeze_config=freeze_lm freeze_vision freeze_aligner": "nothing to train",
        "video_max_pixels=9": "Video is not built",
        "use_pic_id=true": "numbered only if",
        "min_pixels=999": "above max_pixels",
    }.items():
        with pytest.raises(ConfigError, match=cause):
            load_config(run_config, [wrong, "max_pixels=99"])


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    "settings", [["fine_tuning=Full"], ["freeze_config=freeze_vision"], ["stage=DPO"]]
)
def test_a_run_resumes_to_the_same_bytes(run_config, cli, tmp_path, settings):
    if "stage=DPO" in settings:
        pairs = images.write_mixed(tmp_path, "DPO")
        settings = [*settings, f"train_dataset_path={pairs}", f"eval_dataset_path={pairs}"]
    command, out = ["train", run_config, "save_steps=3", *settings], tmp_path / "out"
    cli(*command)
    whole, (before, *_, after) = result_bytes(out), metrics(out, "eval_loss")
    assert after[1] < before[1]
    rewind(out, 3)
    assert "Resuming" in cli(*command) and result_bytes(out) == whole
    rewind(out, 3)
    assert "freeze_config" in cli(*command, "freeze_config=freeze_lm", exit_code=2)


@pytest.mark.slow
def test_two_ranks_give_the_run_of_one(run_config, cli, tmp_path):
    common = ["train", run_config, "global_batch_size=2", "packing=false", "adam_epsilon=1e-5"]
    cli(*common, "eval_metrics=edit_distance")
    run(*common, "eval_metrics=edit_distance", "nproc_per_node=2", f"output_dir={tmp_path}/two")
    assert_same_run(tmp_path / "out", tmp_path / "two")
    assert metrics(tmp_path / "out", "eval_edit_distance") == metrics(
        tmp_path / "two", "eval_edit_distance"
    )


def test_erniekits_keys_keep_their_meaning(run_config, cli, tmp_path, vision_models):
    names = images.draw_files(tmp_path, 3)
    texts = [{"text": "OCR:", "tag": "mask"}, {"text": "cat", "tag": "no_mask"}]
    rows = [
        {"image_info": [{"matched_text_index": 0, "image_url": names[n % 3]}], "text_info": texts}
        for n in range(14)
    ]
    (tmp_path / "ocr.jsonl").write_text(json.dumps(rows))
    theirs = (
        "stage=OCR-VL-SFT train_dataset_type=erniekit multimodal=True use_pic_id=False "
        "padding=False "
        "sft_replace_ids=True sft_image_normalize=True sft_image_rescale=True image_dtype=float32 "
        "prefetch_factor=10 from_scratch=0 convert_from_hf=True save_to_hf=True fine_tuning=Full "
        "packing=True packing_size=3 gradient_accumulation_steps=2 max_steps=4 max_seq_len=50"
    )
    paths = [
        f"train_dataset_path={tmp_path}/ocr.jsonl",
        f"model_name_or_path={vision_models['paddleocr_vl']}",
    ]
    cli("train", run_config, *theirs.split(), *paths, "do_eval=false")
    assert [count for _, count in metrics(tmp_path / "out", "samples")] == [6, 6, 2, 6]
    assert "Packs: 5 of 3 rows" in cli("prepare", run_config, *theirs.split(), *paths, "do_eval=no")


def test_every_command_prompts_as_training_did(run_config, cli, tmp_path, vision_models, prompts):
    settings = [
        f"model_name_or_path={vision_models['idefics3']}",
        "max_pixels=256",
        "eval_metrics=edit_distance",
    ]
    cli("train", run_config, *settings, "learning_rate=3e-2", "max_steps=30")
    out, rows = tmp_path / "out", tmp_path / "images-SFT.jsonl"
    in_training = [
        json.loads(line) for line in (out / "answers-after.jsonl").read_text().splitlines()
    ]
    asked = sorted(prompts[-len(in_training) :])
    cli("export", out)
    for target in (out, out / "export"):
        prompts.clear()
        cli("predict", target, rows, "--output", tmp_path / "answers.jsonl", "--max-new-tokens", 4)
        answers = [
            json.loads(line) for line in (tmp_path / "answers.jsonl").read_text().splitlines()
        ]
        assert sorted(prompts) == asked
        for key in ("prediction", "reference"):
            assert [answer[key] for answer in answers] == [answer[key] for answer in in_training]
    assert in_training[0]["question"] == "the cat?"
    assert answers[0]["prediction"].startswith("cat") and answers[0]["reference"] == "cat 0"
    image = tmp_path / "images/0.png"
    said = cli("chat", out, "--image", image, "--prompt", "the cat?", "--max-new-tokens", 4)
    assert prompts[-1] in asked and said.splitlines()[0] == answers[0]["prediction"]
    assert "gone.png) does not exist" in cli("chat", out, "--image", "gone.png", exit_code=1)
    assert "data:image/jpeg" in (out / "report.html").read_text()


def test_an_engine_sees_a_file_as_it_is_now(qwen, tmp_path, prompts):
    engine = Engine(qwen)
    for seed in range(2):
        images.drawn(seed).save(tmp_path / "a.png")
        engine.generate([{"prompt": "q", "image": tmp_path / "a.png"}], max_new_tokens=1)
    assert prompts[0] != prompts[1]


def test_the_pages_show_images_and_names_as_text(qwen, data, cli, tmp_path):
    images.drawn(0).save(tmp_path / "<b>.png")
    rows, page = data([images.about(["<b>.png"], "q", "a")]), tmp_path / "page.html"
    for command in ("check", "preview"):
        printed = cli(command, rows, "--tokenizer", qwen, "--html", page)
        assert page.read_text().count('<img src="data:image/jpeg;base64,') == 1
        assert "&lt;b&gt;.png" in page.read_text() and "<b>" not in page.read_text()
    assert "<b>.png, 60 x 40, as 17 tokens»q" in printed


def test_the_estimate_counts_a_trained_vision_encoder(run_config, cli):
    learning, frozen = (
        json.loads(
            cli("estimate", run_config, "fine_tuning=Full", f"freeze_config={part}", "--json")
        )["parts"]
        for part in ("", "freeze_vision")
    )
    assert learning["tower"] > frozen["tower"] > 0 and learning["optimizer"] > frozen["optimizer"]


@pytest.mark.parametrize(("count", "least"), [(20, 16), (2, 4), (1, 1)])
def test_a_split_goes_by_images_at_any_size(qwen, data, tmp_path, count, least):
    names = images.draw_files(tmp_path, count)
    rows = data([images.about([names[n // 4]], f"q{n}", "a") for n in range(4 * count)])

    def asked(split, **options):
        options |= {"eval_split": 0.2, "split": split, "packing": False}
        reader = VisionSFTReader(rows, qwen, **options)
        return {int(re.search(r"q(\d+)", reader.as_text(batch))[1]) for batch in reader}

    held, trained = asked("eval"), asked("train")
    assert len(held) == least and len(trained - held) == 4 * count - least
    if count > 1:
        assert held == asked("eval", max_pixels=100)
        assert not {n // 4 for n in held} & {n // 4 for n in trained}


def test_a_runs_image_root_is_for_its_own_rows(run_config, cli, data, tmp_path):
    (tmp_path / "root").mkdir()
    (tmp_path / "images").rename(tmp_path / "root/images")
    cli("train", run_config, f"image_root={tmp_path}/root", "max_steps=1")
    out, other = tmp_path / "out", data([images.about(["images/0.png"], "q", "a")])
    cli("eval", out)
    for words in (
        ["eval", out, f"eval_dataset_path={other}"],
        ["predict", out, other, "--output", tmp_path / "answers.jsonl"],
    ):
        assert f"({tmp_path}/images/0.png) does not exist" in cli(*words, exit_code=1)
