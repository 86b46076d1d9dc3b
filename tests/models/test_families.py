"""Each family against `transformers`, in what it computes and in what it writes."""

import json

import numpy as np
import paddle
import pytest
import safetensors.numpy
from peer import cases
from support import tiny
from support.models import load, logits, sequence

from erniekit import ConfigError
from erniekit.checkpoint import loading, saving
from erniekit.checkpoint.loading import to_array
from erniekit.checkpoint.model_files import ModelFiles
from erniekit.checkpoint.peft import transposed_weights
from erniekit.config.runtime import Runtime
from erniekit.ops import reference
from erniekit.ops.cpu import layers
from erniekit.ops.cpu.backend import OneDnnOps
from erniekit.ops.cpu.portable import PortableCpuOps

#: The first is the one with compiled kernels, if those are built.
BACK_ENDS = [
    loading.choose_ops(Runtime(device="cpu")),
    OneDnnOps("float32"),
    PortableCpuOps(),
    reference.Ops(),
]


@pytest.mark.parametrize("ops", BACK_ENDS, ids=type)
@pytest.mark.parametrize("name", [*cases.TEXT_FAMILIES, *cases.SECOND_CASES])
def test_logits_and_gradients_equal_transformers(name, ops, monkeypatch):
    monkeypatch.setattr(reference, "CHUNK_LOGITS", 96 * 32)  # Some are kept, and some recomputed.
    monkeypatch.setattr(layers, "KEPT_CHUNKS", 2)
    monkeypatch.setattr(loading, "choose_ops", lambda *_: ops)
    model = load(cases.family_folder(name))
    expected = cases.expected_arrays(cases.family_folder(name))
    np.testing.assert_allclose(logits(model, cases.IDS), expected["logits"], rtol=0, atol=1e-4)
    (-model(sequence(model, cases.IDS))[:-1].mean()).backward()
    assert model.trained_parameters().keys() == expected.keys() - {"logits"}
    for key, parameter in model.trained_parameters().items():
        gradient = parameter.grad.numpy()
        if key in transposed_weights(model):
            gradient = gradient.swapaxes(-1, -2)
        np.testing.assert_allclose(gradient, expected[key], rtol=1e-3, atol=1e-5)


def test_a_square_layer_is_transposed_whatever_its_name(model):
    loaded = load(model)
    loaded.model.router = paddle.nn.Linear(4, 4)
    loaded.model.table_proj = paddle.nn.Embedding(4, 4)
    transposed = loading.linear_weights(loaded)
    assert "model.router.weight" in transposed and "model.table_proj.weight" not in transposed


def stored_values(folder):
    files = map(safetensors.numpy.load_file, folder.glob("model*.safetensors"))
    return {name: w.astype(np.float32).tolist() for file in files for name, w in file.items()}


def test_an_export_has_the_weights_and_files_that_transformers_accepted(tmp_path):
    for name, folder in cases.export_families(tmp_path).items():
        assert stored_values(folder) == stored_values(cases.family_folder(name.partition("-")[0]))
        assert cases.form(folder) == cases.golden("accepted")[name]


def test_a_tuned_model_has_the_files_that_transformers_accepted(model, tmp_path):
    run = cases.tune(tmp_path / "full", model, "fine_tuning=Full")
    assert cases.form(run / "model") == cases.golden("accepted")["full"]


def test_half_precision_weights_load_and_save(tmp_path):
    source = cases.family_folder("ernie4_5")
    with loading.empty_init("bfloat16"):
        files = ModelFiles(str(source))
        loaded = files.family.build(files.config, reference.Ops())
    loading.WeightLoader(files, loaded).fill_all()
    weights = ((path, to_array(parameter)) for path, parameter in loaded.named_parameters())
    saving.save_model(tmp_path, loaded, weights, files, "bfloat16")
    assert cases.form(tmp_path)["model.safetensors"] == cases.form(source)["model.safetensors"]
    assert stored_values(tmp_path) == stored_values(source)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "mixtral"}, "mixtral.*deepseek_v3"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        ({"use_sliding_window": True}, "use_sliding_window"),
        ({"hidden_act": "gelu"}, "hidden_act: gelu"),
        ({"quantization_config": {"bits": 4}}, "quantization_config.*unquantised weights"),
        ({"num_hidden_layers": 3}, "lacks model.layers.2"),
        ({"num_hidden_layers": 1}, "unexpected model.layers.1"),
        ({"tie_word_embeddings": False}, "lacks lm_head.weight"),
        ({"sliding_window": 64}, "sliding_window: 64"),
        ({"rope_scaling": "linear"}, "describes no model"),
        ({"architectures": [1]}, "describes no model"),
        ({"max_position_embeddings": "long"}, "describes no model"),
        ({"rope_scaling": {"type": "linear"}}, "lacks 'factor'"),
        ({"intermediate_size": 8}, "wrong shape for model.layers.0.mlp"),
    ],
)
def test_an_unsupported_or_mismatched_config_is_refused_by_name(tmp_path, changes, named):
    with pytest.raises(ConfigError, match=named):
        load(tiny.write_model(tmp_path, **changes))


@pytest.mark.parametrize("name", ["model.norm.weight", "model.layers.0.self_attn.o_proj.weight"])
def test_training_names_a_missing_tensor(cli, config, tmp_path, name):
    file = tiny.write_model(tmp_path / "cut") / "model.safetensors"
    weights = safetensors.numpy.load_file(file)
    del weights[name]
    safetensors.numpy.save_file(weights, file)
    assert f"lacks {name}" in cli("train", config, f"model_name_or_path={file.parent}", exit_code=2)


def test_samples_beyond_the_models_context_are_warned_of(cli, config, tmp_path):
    def printed(context, *words):
        folder = tiny.write_model(tmp_path / str(context), max_position_embeddings=context)
        settings = [f"model_name_or_path={folder}", f"output_dir={folder}/out", "max_steps=1"]
        return cli(*words, config, *settings, "max_seq_len=400")

    for command in (["train"], ["eval"], ["chat", "--prompt", "the cat", "--max-new-tokens", 1]):
        assert "was made for 8 (max_position_embeddings)" in printed(8, *command)
        assert "max_position_embeddings" not in printed(200, *command)  # Only packs are longer.


def test_a_base_model_is_saved_to_stop_on_the_end_of_turn(cli, config, tmp_path, tokenizer):
    end_of_text = tokenizer.token_to_id("<|endoftext|>")
    base = tiny.write_model(tmp_path / "base", eos_token_id=end_of_text)
    tiny.write_tokenizer(base, None, eos_token="<|endoftext|>")
    cli("train", config, f"model_name_or_path={base}", "chat_template=chatml", "max_steps=1")
    saved = json.loads((tmp_path / "out/model/generation_config.json").read_text())
    assert saved["eos_token_id"] == [end_of_text, tokenizer.token_to_id("<|im_end|>")]
    assert "<tool_call>" in (tmp_path / "out/model/chat_template.jinja").read_text()
