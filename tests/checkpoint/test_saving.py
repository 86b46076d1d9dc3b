"""A saved model has the dtype key and the tokenizer class that other tools need."""

import json

import pytest
import sentencepiece
from support import tiny


def exported(cli, base, name):
    cli("export", base, "--output", base.parent / "export")
    return json.loads((base.parent / "export" / name).read_text())


def test_the_dtype_has_the_one_key_that_fastdeploy_accepts(cli, tmp_path):
    settings = exported(cli, tiny.write_model(tmp_path / "base", dtype="bfloat16"), "config.json")
    assert settings["torch_dtype"] == "float32" and "dtype" not in settings


@pytest.mark.parametrize("adds_a_space", [False, True])
def test_a_paddle_only_tokenizer_class_is_replaced_by_a_known_one(cli, tmp_path, adds_a_space):
    base = tiny.write_model(tmp_path / "base")
    (base / "tokenizer.json").unlink()
    with (base / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(["a cat sat", "the red dog"]),
            model_writer=file,
            model_type="char",
            add_dummy_prefix=adds_a_space,
            minloglevel=2,
        )
    (base / "tokenizer_config.json").write_text('{"tokenizer_class": "Ernie4_5_Tokenizer"}')
    settings = exported(cli, base, "tokenizer_config.json")
    assert settings["tokenizer_class"] == "LlamaTokenizer"
    assert settings.get("add_prefix_space", True) == adds_a_space


def test_a_known_tokenizer_class_is_kept(cli, tmp_path):
    base = tiny.write_model(tmp_path / "base")
    tiny.write_tokenizer(base, tokenizer_class="Qwen2Tokenizer")
    settings = exported(cli, base, "tokenizer_config.json")
    assert settings["tokenizer_class"] == "Qwen2Tokenizer" and "add_prefix_space" not in settings
