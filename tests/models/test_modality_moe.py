"""ERNIE-4.5-VL's experts by modality, their routers' losses, and its template's placeholder."""

import json

import pytest
import safetensors.numpy
from peer import cases, moe_cases, vision_cases
from support import images, tiny
from support.marks import slow
from support.models import inputs, load
from support.rows import chat, contents, write_rows
from support.running import metrics, run_all, write_config

from erniekit import VisionSFTReader

#: Each has all rows in its one step. Without packing, some batches have only text.
LAYOUTS = {
    "one pack": ["max_seq_len=2000"],
    "unshared": ["max_seq_len=2000", "share_prefixes=false"],
    "unpacked": ["packing=false", "gradient_accumulation_steps=8", "recompute=true"],
}


@pytest.fixture
def base(vision_models):
    return vision_models[images.ERNIE]


@pytest.fixture
def job(base, tmp_path):
    """Without a clip, AdamW's first moment is then a tenth of the gradient."""
    return write_config(
        tmp_path / "job.yaml",
        model_name_or_path=base,
        train_dataset_path=write_rows(tmp_path / "rows.jsonl", vision_cases.routed_rows(tmp_path)),
        fine_tuning="Full",
        max_grad_norm=0,
        batch_size=1,
        max_steps=1,
        save_steps=1,
        device="cpu",
        output_dir=tmp_path / "out",
        **{f"{name}_lambda": value for name, value in moe_cases.LAMBDAS.items()},
    )


def assert_as_in_pytorch(out):
    expected = cases.golden("vision_routers")
    for name, value in expected["figures"].items():
        assert metrics(out, name) == [(1, pytest.approx(value, rel=1e-4))], name
    moments = safetensors.numpy.load_file(out / "checkpoint-1/moment1.safetensors")
    norms = {name: 10 * (moments[name] ** 2).sum() ** 0.5 for name in expected["gradient norms"]}
    assert norms == pytest.approx(expected["gradient norms"], rel=1e-4)


@pytest.mark.parametrize("layout", [slow("one pack"), slow("unshared"), "unpacked"])
def test_no_layout_changes_the_routers_losses_or_gradients(cli, job, tmp_path, layout):
    cli("train", job, *LAYOUTS[layout])
    assert_as_in_pytorch(tmp_path / "out")


@pytest.mark.slow
def test_two_ranks_change_nothing_even_if_one_has_only_padding(job, tmp_path):
    commands = [["train", job, *words, f"output_dir={name}"] for name, words in LAYOUTS.items()]
    commands[-1].append("gradient_accumulation_steps=4")
    run_all(commands, 2, cwd=tmp_path)
    for name in LAYOUTS:
        assert_as_in_pytorch(tmp_path / name)


def test_a_step_of_text_leaves_the_image_routers_out_of_the_metrics(cli, job, data, tmp_path):
    cli("train", job, f"train_dataset_path={data([chat('the red cat sat', 'one dog ' * 9)])}")
    [(_, idle)], [(_, norm)] = (metrics(tmp_path / "out", k) for k in ("idle_experts", "grad_norm"))
    assert idle < 0.5 and 0 < norm < float("inf")


def test_a_batch_of_text_gives_the_image_experts_a_gradient_of_zeros(base, data):
    model = load(base)
    [batch] = inputs(model, VisionSFTReader(data([chat("the cat", "sat")]), base))
    model(batch).sum().backward()
    is_moved = {path: p.grad.numpy().any() for path, p in model.trained_parameters().items()}
    assert [moved for path, moved in is_moved.items() if ".vision_moe." in path] == [False] * 6
    assert [moved for path, moved in is_moved.items() if ".text_moe." in path] == [True] * 6


def test_only_the_template_can_write_the_placeholders_alias(data, tmp_path):
    base = images.write_model(tmp_path / "base", images.FLAT_ERNIE)
    names = images.draw_files(tmp_path, 1)
    placeholder = json.loads((base / "config.json").read_text())["im_patch_id"]
    counts = []
    for question in ("<image>", "<image><|image@placeholder|>"):
        [batch] = VisionSFTReader(data([images.about(names, question, "a")]), base)
        counts.append(batch["input_ids"].numpy().ravel().tolist().count(placeholder))
    assert counts[0] == counts[1] > 0


@pytest.mark.slow
def test_it_trains_with_a_sentencepiece_file_and_added_tokens(cli, job, tmp_path):
    """As the published repositories have them."""
    base = images.write_model(tmp_path / "base", images.FLAT_ERNIE)
    (base / "tokenizer.json").unlink()
    tiny.write_pieces(base, add_dummy_prefix=False)
    ids = {"im_patch_id": 300, "image_start_token_id": 301, "image_end_token_id": 302}
    added = dict(zip(("<image>", "<start>", "<end>"), ids.values()))
    (base / "added_tokens.json").write_text(json.dumps(added))
    template = images.TEMPLATES[images.FLAT_ERNIE].replace("im_end", "end_of_sentence")
    (base / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    settings = json.loads((base / "config.json").read_text())
    (base / "config.json").write_text(json.dumps(settings | ids))
    cli("train", job, f"model_name_or_path={base}", "max_seq_len=2000")
    cli("export", tmp_path / "out")
    rows = tmp_path / "rows.jsonl"
    ours, exported = (contents(VisionSFTReader(rows, f)) for f in (base, tmp_path / "out/export"))
    assert ours == exported
    assert "<|image@placeholder|>" in (tmp_path / "out/export/chat_template.json").read_text()
