"""The MoE auxiliary losses and the logged load equal PyTorch's, however a step is laid out."""

import numpy as np
import pytest
import safetensors.numpy
from peer import cases, moe_cases
from support.rows import random_chats, random_pairs, write_rows
from support.running import assert_same_curve, metrics, run_all, write_config

from erniekit import SFTReader
from erniekit.data.batching.forest import flatten
from erniekit.data.batching.loader import Position
from erniekit.training.trainer import Trainer

LAMBDAS = {f"{name}_lambda": value for name, value in moe_cases.LAMBDAS.items()}
#: Each has all rows in its one step.
LAYOUTS = {
    "one pack": ["max_seq_len=2000"],
    "unshared": ["max_seq_len=2000", "share_prefixes=false", "recompute=true"],
    "accumulated": ["max_seq_len=150", "gradient_accumulation_steps=12", "recompute=true"],
    "unpacked": ["packing=false", "batch_size=3", "gradient_accumulation_steps=6"],
}


@pytest.fixture
def job(ernie, tmp_path):
    """Without a clip, AdamW's first moment is then a tenth of the gradient."""
    return write_config(
        tmp_path / "job.yaml",
        model_name_or_path=ernie,
        train_dataset_path=write_rows(tmp_path / "rows.jsonl", moe_cases.ROWS),
        fine_tuning="Full",
        max_grad_norm=0,
        batch_size=1,
        max_steps=1,
        save_steps=1,
        device="cpu",
        output_dir=tmp_path / "out",
        **LAMBDAS,
    )


def assert_as_in_pytorch(out):
    expected = cases.golden("mixtures/routers/figures")
    loads = np.array(expected["loads"]) / np.mean(expected["loads"])
    of_load = {"expert_load_max": loads.max(), "expert_load_spread": loads.std()}
    for name, value in (
        expected["figures"] | of_load | {"idle_experts": (loads == 0).mean()}
    ).items():
        assert metrics(out, name) == [(1, pytest.approx(value, rel=1e-4))], name
    moments = safetensors.numpy.load_file(out / "checkpoint-1/moment1.safetensors")
    gradients = cases.expected_arrays(moe_cases.FOLDER / "routers")
    assert moments.keys() == gradients.keys()
    for name, moment in moments.items():
        ours = 10 * (moment.T if "_proj" in name and moment.ndim == 2 else moment)
        # To `transformers`, ERNIE's token 0 is padding, which gets no gradient.
        np.testing.assert_allclose(ours[1:], gradients[name][1:], 1e-3, 1e-5, err_msg=name)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_no_layout_changes_the_losses_or_the_gradient(cli, job, tmp_path, layout):
    cli("train", job, *LAYOUTS[layout])
    assert_as_in_pytorch(tmp_path / "out")


@pytest.mark.slow
def test_two_ranks_change_nothing_even_if_one_has_only_padding(cli, job, data, tmp_path):
    layouts = {name: LAYOUTS[name] for name in ("one pack", "accumulated")}
    commands = [["train", job, *words, f"output_dir={name}"] for name, words in layouts.items()]
    # Several steps of LoRA on frozen weights in bfloat16.
    pairs = ["stage=DPO", f"train_dataset_path={data(random_pairs(20))}", "fine_tuning=LoRA"]
    pairs += ["max_seq_len=100", "global_batch_size=4", "max_steps=3", "learning_rate=1e-3"]
    run_all([*commands, ["train", job, *pairs, "output_dir=pairs"]], 2, cwd=tmp_path)
    for name in layouts:
        assert_as_in_pytorch(tmp_path / name)
    cli("train", job, *pairs)
    for key in ("loss", "moe_aux_loss", "grad_norm"):
        assert_same_curve(tmp_path / "out", tmp_path / "pairs", key)


@pytest.mark.parametrize("seed", range(3))
def test_a_position_counts_once_for_each_sequence_that_it_is_in(model, data, seed):
    def counted(**options):
        reader = SFTReader(data(random_chats(20, seed)), model, max_seq_len=500, **options)
        flats = [flatten(batch.forest) for batch in reader._loader.batches(Position())]
        weights = [flat.multiplicities() for flat in flats]
        places = [flat.ids * 500 + flat.positions for flat in flats]
        return np.bincount(np.concatenate(places), np.concatenate(weights)), max(map(max, weights))

    (alone, most_alone), (shared, most) = counted(packing=False), counted(batch_size=2)
    assert most_alone == 1 < most
    assert np.array_equal(np.trim_zeros(alone), np.trim_zeros(shared))


@pytest.mark.parametrize(("tuning", "default"), [("Full", 1e-5), ("LoRA", 0)])
def test_only_a_balance_loss_costs_a_prepass(cli, job, tmp_path, tuning, default, monkeypatch):
    passes, rehearse = [], Trainer._forward_no_grad
    monkeypatch.setattr(
        Trainer, "_forward_no_grad", lambda *args: passes.append(1) or rehearse(*args)
    )
    words = [job, f"fine_tuning={tuning}", "packing=false", "gradient_accumulation_steps=3"]
    words += ["max_steps=2", "moe_orthogonal_loss_lambda="]
    cli("train", *words, "moe_aux_loss_lambda=")
    assert len(passes) == 4 * bool(default)
    cli("train", *words, f"moe_aux_loss_lambda={default}", f"output_dir={tmp_path}/named")
    assert metrics(tmp_path / "out", "grad_norm") == metrics(tmp_path / "named", "grad_norm")


@pytest.mark.slow
def test_the_balance_loss_evens_the_load(cli, job, tmp_path):
    words = [job, "max_steps=25", "learning_rate=1e-2", "max_seq_len=2000", "save_strategy=no"]
    words += ["moe_z_loss_lambda=0", "moe_orthogonal_loss_lambda=0", "moe_use_aux_free=false"]
    spreads = []
    for weight in (0, 1):
        cli("train", *words, f"moe_aux_loss_lambda={weight}", f"output_dir={tmp_path}/{weight}")
        spreads.append(metrics(tmp_path / str(weight), "expert_load_spread")[-1][1])
    assert spreads[1] < 0.5 * spreads[0]
