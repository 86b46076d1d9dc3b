"""Sharing changes nothing that is learned, and never joins two images."""

import json
import random

import numpy as np
import paddle
import pytest
from PIL import Image
from support import images
from support.marks import slow
from support.models import inputs, load
from support.rows import chat
from support.running import assert_same_run, result_bytes, run

from erniekit import VisionSFTReader
from erniekit.data.images import placeholders
from erniekit.data.samples.builder import common_length
from erniekit.models.vision import ImageFeatureCache, VisionEncoder
from erniekit.ops import attention, reference
from erniekit.ops.cpu import attention as cpu_attention
from erniekit.ops.cpu import mkl
from erniekit.ops.cpu.portable import PortableCpuOps


def random_rows(seed, folder):
    draw, names = random.Random(seed), images.draw_files(folder, 4)
    rows = []
    for _ in range(12):
        turns, shown = [], []
        for _ in range(draw.choice([1, 1, 2])):
            shown += (added := draw.choices(names, k=draw.choice([0, 1, 1, 2])))
            turns += ["<image>" * len(added) + draw.choice(["the cat", "dog"]), draw.choice("abc")]
        rows.append(images.about(shown, *turns, system=draw.choice([None, "sat"])))
    return rows


def loss_and_gradients(folder, reader):
    model, total = load(folder), 0
    for batch in inputs(model, reader):
        (loss := -model(batch).sum()).backward()
        total += loss.item()
    trained = model.trained_parameters().values()
    return total, np.concatenate([p.grad.numpy().ravel() for p in trained])


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("family", [*images.KINDS[:3], *map(slow, images.KINDS[3:])])
def test_every_layout_gives_the_same_loss_and_gradients(
    vision_models, family, seed, data, tmp_path
):
    rows, folder = data(random_rows(seed, tmp_path)), vision_models[family]
    layouts = [
        {"packing": False},
        {"share_prefixes": False},
        {"batch_size": 2},
        {"packing_size": 7},
    ]
    (alone, expected), *others = (
        loss_and_gradients(folder, VisionSFTReader(rows, folder, max_seq_len=240, **layout))
        for layout in layouts
    )
    rounding = max(1e-4, 5e-5 * np.abs(expected).max())
    for loss, gradients in others:
        assert loss == pytest.approx(alone, rel=1e-5)
        np.testing.assert_allclose(gradients, expected, rtol=1e-3, atol=rounding)


def test_an_image_is_shown_once_for_all_its_questions_and_two_never_merge(qwen, data, tmp_path):
    first, _, second = images.draw_files(tmp_path, 3)
    copy = images.data_uri(images.drawn(0))
    rows = [images.about([name], word, "a") for name in (first, second, copy) for word in "xy"]
    [batch] = VisionSFTReader(data([*rows, chat("x", "a")]), qwen)
    assert batch["image_grid_thw"].shape[0] == 2
    assert not np.array_equal(*np.split(batch["pixel_values"].numpy(), 2))
    assert (batch["input_ids"] == load_placeholder(qwen)).sum() == 2 * 15


def load_placeholder(folder):
    return json.loads((folder / "config.json").read_text())["image_token_id"]


def test_two_images_are_no_duplicates_and_no_overlap(qwen, data, tmp_path, cli):
    first, _, second = images.draw_files(tmp_path, 3)
    rows = data([images.about([name], "q", "a") for name in (first, second, first)])
    held_out = data([images.about([images.data_uri(images.drawn(8))], "q", "a")])
    report = json.loads(
        cli("check", rows, "--tokenizer", qwen, f"eval_dataset_path={held_out}", "--json")
    )
    assert [copy["row"][-2:] for copy in report["duplicates"]] == [":3"] and not report["overlap"]


def test_hash_tokens_that_begin_alike_by_chance_share_nothing():
    start = [5, 6, placeholders.FIRST_HASH_TOKEN + 1, placeholders.HASH_CONTINUATION + 2]
    first, other = (
        np.array([*start, placeholders.HASH_CONTINUATION + n, 7], np.uint32).tobytes()
        for n in (3, 4)
    )
    assert (common_length(first, other), common_length(first, first)) == (2, 6)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(("budget", "passes"), [(2, 4), (0, 24)])
@pytest.mark.parametrize("frozen", ["freeze_vision", "freeze_vision,freeze_aligner"])
def test_a_frozen_vision_encoder_sees_an_image_once_within_its_budget(
    run_config, cli, tmp_path, monkeypatch, frozen, budget, passes
):
    seen, encode = [], VisionEncoder._encoded
    monkeypatch.setattr(
        VisionEncoder,
        "_encoded",
        lambda self, frames, aligns: seen.extend(frames) or encode(self, frames, aligns),
    )
    common = [run_config, f"freeze_config={frozen}", "max_seq_len=999", "do_eval=false"]
    common += ["batch_size=1"]  # A step is then an epoch.
    cli("train", *common, f"image_cache_gb={budget}")
    assert len(seen) == passes
    cli("train", *common, f"image_cache_gb={2 - budget}", f"output_dir={tmp_path}/other")
    assert result_bytes(tmp_path / "out") == result_bytes(tmp_path / "other")


@pytest.mark.parametrize(("pages", "encoded", "kept"), [([0, 1, 2], 3, 0), ([0, 1, 0], 2, 2)])
def test_one_epoch_keeps_its_images_only_if_rows_share_them(
    run_config, cli, data, tmp_path, monkeypatch, pages, encoded, kept
):
    caches, offer = [], ImageFeatureCache.offer
    monkeypatch.setattr(
        ImageFeatureCache, "offer", lambda self, *given: caches.append(self) or offer(self, *given)
    )
    for page in pages:
        Image.new("RGB", (56, 56), (page, 0, 0)).save(tmp_path / f"{page}.png")
    rows = [
        {"prompt": f"q{n}", "completion": "a", "images": [f"{page}.png"]}
        for n, page in enumerate(pages)
    ]
    one_epoch = ["max_steps=-1", "num_train_epochs=1", "do_eval=false", "samples_per_step=1"]
    cli(
        "train",
        run_config,
        "lora_target_modules=q_proj",
        f"train_dataset_path={data(rows)}",
        *one_epoch,
    )
    assert (len(caches), len(caches[0]._arrays)) == (encoded, kept)


@pytest.mark.parametrize("spread", [1, 40])
def test_the_vision_encoders_blockwise_attention_is_plain_attention(monkeypatch, spread):
    monkeypatch.setattr(attention, "BLOCK_SCORES", 999)
    monkeypatch.setattr(cpu_attention, "_BLOCK_SCORES", 999)
    query, key, value = np.random.RandomState(0).standard_normal((3, 300, 2, 8)).astype(np.float32)
    scores = np.einsum("qhd,khd->hqk", query.astype(float), key * spread) / 8**0.5
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    expected = np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), value)
    for ops in (reference.Ops(), PortableCpuOps()):
        with paddle.no_grad():
            attended = ops.tower_attention(*map(paddle.to_tensor, (query, key * spread, value)))
        np.testing.assert_allclose(attended.numpy(), expected, atol=1e-4)


@pytest.mark.slow
def test_encoding_images_in_parallel_gives_the_same_run(run_config, tmp_path):
    for threads in "13":
        words = [
            "train",
            run_config,
            "lora_target_modules=q_proj",
            f"output_dir={tmp_path / threads}",
        ]
        run(*words, OMP_NUM_THREADS=threads, MKL_DYNAMIC="false")
    assert_same_run(tmp_path / "1", tmp_path / "3")


@pytest.mark.skipif(not mkl.library(), reason="This build of Paddle has no MKL.")
def test_a_cached_image_is_encoded_on_the_same_cores_in_any_batch():
    def cores_of(sizes, batch_invariant):
        def count(job):
            return job, mkl.library().MKL_Get_Max_Threads()

        return PortableCpuOps().map_images(count, sizes, sizes, batch_invariant=batch_invariant)

    before = mkl.library().MKL_Set_Num_Threads_Local(2)
    try:
        small, page = cores_of([64, 64], True)[0], cores_of([9000], True)[0]
        assert (small, page) == ((64, 1), (9000, mkl.library().MKL_Get_Max_Threads()))
        assert cores_of([64], True) == [small]
        assert cores_of([64, 9000, 64, 64], True) == [small, page, small, small]
        assert cores_of([64] * 3, False) == [small, small, (64, page[1])]
    finally:
        mkl.library().MKL_Set_Num_Threads_Local(before)
