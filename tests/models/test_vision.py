"""Each vision family against `transformers`: its inputs, its results and its saved files."""

import json
import os

import numpy as np
import paddle
import pytest
import safetensors.numpy
from peer import cases, vision_cases
from support import images
from support.marks import slow
from support.models import inputs, load

from erniekit import ConfigError, DataArguments, Engine, VisionSFTReader, hub, registry
from erniekit.checkpoint import loading
from erniekit.checkpoint.model_files import ModelFiles
from erniekit.data.images.files import UnusableImage
from erniekit.data.images.processor import load_image_processor
from erniekit.inference import scheduler
from erniekit.ops import attention, reference


@pytest.fixture
def conversation(tmp_path):
    return vision_cases.write_conversation(tmp_path)


def expected(family):
    return cases.expected_arrays(images.golden_folder(family))


def file_format(folder):
    with safetensors.safe_open(folder / "model.safetensors", "np") as file:
        return file.metadata()["format"]


def loss_of(model, reader):
    [batch] = inputs(model, reader)
    return -model(batch).mean()


@pytest.mark.parametrize("family", registry.PROCESSORS)
def test_ids_labels_positions_and_pixels_equal_transformers(family, conversation, tmp_path):
    folder, theirs = images.write_model(tmp_path / "model", family), expected(family)
    [batch] = VisionSFTReader(conversation[0], folder, max_seq_len=400)
    ours = {key: tensor.numpy() for key, tensor in batch.items()}
    end = np.flatnonzero(theirs["labels"][0] >= 0)[-1] + 1
    assert ours["input_ids"][0, :end].tolist() == theirs["input_ids"][0, :end].tolist()
    assert ours["labels"][0, : end - 1].tolist() == theirs["labels"][0, 1:end].tolist()
    positions = theirs.get("position_ids", np.arange(end)[None])
    assert ours["position_ids"][..., :end].tolist() == positions[..., :end].tolist()
    np.testing.assert_allclose(ours["pixel_values"], theirs["pixel_values"], rtol=0, atol=1e-6)
    np.testing.assert_array_equal(ours.get("image_grid_thw"), theirs.get("image_grid_thw"))


@pytest.mark.parametrize(
    ("family", "way"),
    [
        (family, way) if way == "tuned" or family in images.KINDS[:3] else slow(family, way)
        for family in [*registry.PROCESSORS, *vision_cases.LAYOUTS]
        for way in ("tuned", "reference", "recomputed")
    ],
)
def test_loss_and_gradients_equal_transformers(family, way, conversation, tmp_path, monkeypatch):
    monkeypatch.setattr(attention, "BLOCK_SCORES", 300)
    if way == "reference":
        monkeypatch.setattr(loading, "choose_ops", lambda *_: reference.Ops())
    folder = vision_cases.write_model(tmp_path / "model", family)
    model, theirs = load(folder), expected(vision_cases.family_of(family))
    reader = VisionSFTReader(conversation[0], folder, max_seq_len=400)
    with paddle.no_grad():
        assert loss_of(model, reader).item() == pytest.approx(theirs["loss"][0], abs=1e-5)
    model.gradient_checkpointing = way == "recomputed"
    model.train()
    loss = loss_of(model, reader)
    loss.backward()
    assert loss.item() == pytest.approx(theirs["loss"][0], abs=1e-5)
    transposed, parameters = loading.linear_weights(model), model.trained_parameters()
    assert {f"gradient {path}" for path in parameters} == {k for k in theirs if "gradient" in k}
    for path, parameter in parameters.items():
        gradient = parameter.grad.numpy().T if path in transposed else parameter.grad.numpy()
        rounding = max(5e-6, 4e-5 * np.abs(gradient).max())
        np.testing.assert_allclose(
            gradient, theirs[f"gradient {path}"], 1e-3, rounding, err_msg=path
        )


@pytest.mark.parametrize(
    ("family", "pass_tokens"),
    [
        (family, tokens) if tokens == 512 or family in images.KINDS[:3] else slow(family, tokens)
        for family in images.KINDS
        for tokens in (7, 512)
    ],
)
def test_greedy_answers_equal_transformers(
    family, pass_tokens, conversation, tmp_path, monkeypatch
):
    monkeypatch.setattr(scheduler, "PREFILL_CHUNK_TOKENS", pass_tokens)
    engine, row = Engine(images.write_model(tmp_path / "model", family)), conversation[1]
    rival = row | {"images": [images.drawn(9, size) for size in vision_cases.SIZES]}
    prompts = [rival, "the cat", row, row]
    answers = engine.generate(prompts, max_new_tokens=vision_cases.ANSWER_LENGTH)
    assert answers[2].token_ids == answers[3].token_ids == expected(family)["answer"].tolist()
    assert answers[0].token_ids != answers[2].token_ids


@pytest.mark.parametrize("family", vision_cases.REAL_PROCESSORS)
def test_images_of_any_size_get_the_grid_that_transformers_gives(family, conversation, tmp_path):
    folder = images.write_model(tmp_path / "model", family)
    reader = VisionSFTReader(conversation[0], folder, max_seq_len=400)
    (folder / "preprocessor_config.json").write_text(
        json.dumps(vision_cases.REAL_PROCESSORS[family])
    )
    processor = reader._loader.dataset.processor
    image_processor = load_image_processor(processor.tokenizer, DataArguments())

    def grid(size):
        try:
            if family == "idefics3":
                return "{} {}".format(*image_processor._tiling(image_processor._scaled(*size)))
            return "{} {}".format(*image_processor.layout(*size).grids[0])
        except UnusableImage:
            return "None"

    assert list(map(grid, vision_cases.MANY_SIZES)) == cases.golden("vision_grids")[family].split(
        ","
    )


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("family", vision_cases.WRITTEN)
def test_saved_models_give_the_same_loss_as_in_transformers_and_peft(
    family, conversation, tmp_path
):
    models = vision_cases.tuned_models(tmp_path, family)
    reader = VisionSFTReader(conversation[0], tmp_path / "base", max_seq_len=400)
    with paddle.no_grad():
        untuned = loss_of(load(tmp_path / "base"), reader).item()
        losses = {name: loss_of(load(*paths), reader).item() for name, paths in models.items()}
    # `transformers` cannot read that layout, whose weights are the same.
    key = images.FLAT_ERNIE if family == "ernie -Paddle" else family
    theirs = {name: cases.golden("vision_written")[f"{key} {name}"] for name in models}
    assert losses == pytest.approx(theirs, abs=1e-3)
    assert all(abs(loss - untuned) > 0.004 for loss in losses.values())

    base = safetensors.numpy.load_file(tmp_path / "base/model.safetensors")
    for [folder] in (models["full"], models["export"]):
        saved = safetensors.numpy.load_file(folder / "model.safetensors")
        assert {n: w.shape for n, w in saved.items()} == {n: w.shape for n, w in base.items()}
        assert file_format(folder) == file_format(tmp_path / "base")
        rewritten = {"config.json", "model.safetensors"}
        if [folder] == models["export"]:  # It states what was trained.
            rewritten |= {"tokenizer_config.json", *hub.PROCESSOR_FILES}
        for file in set(os.listdir(tmp_path / "base")):
            content = (folder / file).read_bytes()
            assert file in rewritten or content == (tmp_path / "base" / file).read_bytes()
        settings = json.loads((folder / "config.json").read_text())
        assert ("auto_map" in settings) == (family == "published")
        unused = [name for name in base if "packing" in name or ".head." in name]
        assert all(np.array_equal(saved[name], base[name]) for name in unused)


@pytest.mark.parametrize(
    ("part", "changes", "named"),
    [
        (
            "vision_config",
            {"hidden_act": "quick_gelu"},
            "the vision encoder's hidden_act: quick_gelu",
        ),
        ("text_config", {"model_type": "mistral"}, "a decoder of type mistral"),
        ("text_config", {"attention_dropout": 0.1}, "attention_dropout"),
    ],
)
def test_an_unsupported_option_is_refused_by_name(tmp_path, part, changes, named):
    file = images.write_model(tmp_path / "model", "idefics3") / "config.json"
    settings = json.loads(file.read_text())
    file.write_text(json.dumps(settings | {part: settings[part] | changes}))
    with pytest.raises(ConfigError, match=named):
        ModelFiles(str(file.parent))


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        (images.FLAT_ERNIE, {"moe_num_experts": [5, 4]}),
        (images.FLAT_ERNIE, {"moe_layer_end_index": [2, 1]}),
        (images.FLAT_ERNIE, {"spatial_conv_size": 4}),
        (images.FLAT_ERNIE, {"use_temporal_conv": False}),
        (images.FLAT_ERNIE, {"rope_3d": False}),
        ("qwen3_vl_moe", {"norm_topk_prob": False}),
        ("qwen2_5_vl", {"quantization_config": "awq"}),
    ],
)
def test_a_familys_own_unsupported_option_is_refused_by_name(tmp_path, family, changes):
    file = images.write_model(tmp_path / "model", family) / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    [key] = changes
    with pytest.raises(ConfigError, match=f"asks for {key}: .* not implemented"):
        ModelFiles(str(file.parent))


@pytest.mark.slow
@pytest.mark.parametrize("family", images.KINDS)
def test_bfloat16_stays_near_float32(family, conversation, tmp_path, bfloat16):
    folder = images.write_model(tmp_path / "model", family)
    model = load(folder, dtype="bfloat16")
    reader = VisionSFTReader(conversation[0], folder, max_seq_len=400)
    with paddle.no_grad():
        frozen = loss_of(model, reader).item()
    loss = loss_of(model, reader)
    loss.backward()
    assert [frozen, loss.item()] == pytest.approx([expected(family)["loss"][0]] * 2, abs=0.1)
    assert all(np.isfinite(p.grad.numpy()).all() for p in model.trained_parameters().values())
