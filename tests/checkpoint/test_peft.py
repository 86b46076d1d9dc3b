"""Adapters in `peft`'s files: the same logits in both directions, or a refusal by name."""

import json
import shutil

import numpy as np
import pytest
import safetensors.numpy
from peer import adapter_cases, cases
from peer.adapter_cases import FOLDER, IDS, OURS, PEFTS, shortened
from support.models import load, logits


def assert_gives(name, *model):
    expected = cases.expected_arrays(FOLDER)[name]
    np.testing.assert_allclose(shortened(logits(load(*model), IDS)), expected, rtol=0, atol=2e-3)


@pytest.mark.parametrize("name", PEFTS)
def test_an_adapter_gives_pefts_logits_also_when_it_is_merged(cli, tmp_path, name):
    base = cases.with_tokenizer(PEFTS[name][0], tmp_path / "base")
    assert_gives(name, base, FOLDER / name)
    with pytest.raises(AssertionError):
        assert_gives(name, base)
    cli("export", FOLDER / name, f"model_name_or_path={base}", "-o", tmp_path / "merged")
    assert_gives(name, tmp_path / "merged")


@pytest.mark.parametrize("name", [*PEFTS, *OURS])
def test_a_run_saves_the_adapter_that_peft_accepted(cli, tmp_path, name):
    base, run = adapter_cases.tuned(name, tmp_path)
    accepted, form = cases.golden("pefts/accepted")[name], cases.form(run / "adapter")
    assert {file: form[file] for file in accepted} == accepted
    cli("export", run)
    for model in ([base, run / "adapter"], [base, run / "last-step"], [run / "export"]):
        assert_gives(f"{name} tuned", *model)


@pytest.fixture
def export(cli, tmp_path):
    """Exports an adapter with changed options and tensors, and returns what was printed."""

    def changed(name="patterns", tensors=lambda arrays: arrays, exit_code=2, **options):
        base = cases.with_tokenizer(PEFTS[name][0], tmp_path / "base")
        folder = shutil.copytree(FOLDER / name, tmp_path / "adapter")
        file = folder / "adapter_config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | options))
        file = folder / "adapter_model.safetensors"
        safetensors.numpy.save_file(tensors(safetensors.numpy.load_file(file)), file)
        words = [folder, f"model_name_or_path={base}", "-o", tmp_path / "merged"]
        printed = cli("export", *words, exit_code=exit_code)
        assert (tmp_path / "merged").exists() == (exit_code == 0)
        return printed

    return changed


@pytest.mark.parametrize(
    ("option", "value"),
    [
        *(("init_lora_weights", way) for way in ("pissa", "pissa_niter_4", "olora", "loftq")),
        *((name, True) for name in ("use_dora", "lora_bias", "use_qalora", "of_a_later_release")),
        ("layer_replication", [[0, 1]]),
        ("alora_invocation_tokens", [3]),
        ("peft_type", "IA3"),
    ],
)
def test_an_unsupported_option_is_refused_by_name(export, option, value):
    assert f"uses {option}" in export(**{option: value})


def test_an_unknown_option_that_is_off_is_ignored(export):
    export(of_a_later_release=False, exit_code=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"r": 0}, "r is 0"),
        ({"r": 5}, "does not fit"),
        ({"lora_alpha": "high"}, "lora_alpha is"),
        ({"rank_pattern": {"(": 2}}, "cannot be matched"),
        ({"name": "tokens", "trainable_token_indices": [5, 10**12]}, "trainable_token_indices"),
    ],
)
def test_an_invalid_option_is_refused(export, options, message):
    assert message in export(**options)


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("model.layers.9.norm.weight", "layers.9"),
        ("mlp.experts.0.up_proj.lora_A", "single experts"),
    ],
)
def test_an_unused_tensor_is_refused(export, key, message):
    assert message in export(tensors=lambda arrays: arrays | {key: np.ones(2, np.float32)})
