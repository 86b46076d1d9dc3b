"""Think tags, a template's arguments, and what a template would drop."""

import json

import pytest
from support import tiny
from support.rows import chat, contents
from support.running import ROOT
from support.shapes import TOOLS, turn

from erniekit import ConfigError, DataError, SFTReader, TextReader

REASONED = {"messages": [turn("user", "q"), turn("assistant", "4", reasoning_content="Add.")]}
OFF = {"enable_thinking": False}


@pytest.fixture
def shown(model):
    def shown(name, row, **options):
        template = ROOT / f".venv/templates/trl/chat_templates/{name}.jinja"
        reader = SFTReader([row], model, chat_template=template, **options)
        return reader.as_text(next(iter(reader)))

    return shown


@pytest.mark.parametrize(
    ("name", "row", "ending"),
    [
        ("qwen3", chat("q", "4"), "assistant\n⟦<think>\n\n</think>\n\n4"),
        ("qwen3", chat("q", "4") | {"chat_template_kwargs": OFF}, "<think>\n\n</think>\n\n⟦4"),
        ("qwen3_5_nothink", chat("q", "4"), "<think>\n\n</think>\n\n⟦4"),
        ("qwen3_5_nothink", REASONED, "assistant\n<think>\n⟦Add.\n</think>\n\n4"),
        ("laguna_v3", REASONED, "<assistant><think>⟦Add.</think>4"),
        ("deepseek_r1_distill", chat("q", "<think>\n\n</think>\n\n4"), "<think>\n⟦\n</think>\n\n4"),
        ("deepseek_r1_distill", chat("q", "Add. </think>4"), "<think>\n⟦Add. \n</think>\n\n4"),
        ("deepseekv3_v2", chat("q", "<think>4</think>4"), "⟦<think>\n4\n</think>\n\n4"),
        ("olmo3_think", chat("q", "4"), "assistant\n<think>⟦\n</think>\n\n4"),
        ("deepseekv3_v2", REASONED, "⟦<think>\nAdd.\n</think>\n\n4"),
        ("lfm2_v3", {"messages": 2 * REASONED["messages"]}, "4<|im_end|>⟧\n<|im_start|>user\nq"),
        (
            "qwen3",
            {
                "messages": [
                    REASONED["messages"][0],
                    REASONED["messages"][1] | {"content": "4</think>"},
                ]
            },
            "Add.\n</think>\n\n4</think>",
        ),
        ("gemma4_v6", chat("q", "4"), "model\n<|channel>thought\n<channel|>⟦4"),
    ],
)
def test_think_tags_are_trained_only_where_the_prompt_lacks_them(shown, name, row, ending):
    assert ending in shown(name, row)


def test_a_rows_template_kwargs_override_the_settings(shown, cli, model, data, caplog):
    row = chat("q", "4")
    off = shown("qwen3", row | {"chat_template_kwargs": json.dumps(OFF)})
    assert shown("qwen3", row, chat_template_kwargs=OFF) == off != shown("qwen3", row)
    switched_on = row | {"chat_template_kwargs": {"enable_thinking": True}}
    assert shown("qwen3", switched_on, chat_template_kwargs=OFF) == shown("qwen3", row)
    template = f"chat_template={ROOT}/.venv/templates/trl/chat_templates/qwen3.jinja"
    for spelled in (
        "{enable_thinking: False}",
        "enable_thinking:false",
        '{"enable_thinking": false}',
    ):
        words = [data([row]), "--tokenizer", model, template, f"chat_template_kwargs={spelled}"]
        assert "</think>\n\n⟦4" in cli("preview", *words)
    with pytest.raises(DataError, match="thinking is switched off"):
        shown("qwen3", REASONED, chat_template_kwargs=OFF)
    with pytest.raises(DataError, match="'messages', which is reserved"):
        shown("qwen3", row | {"chat_template_kwargs": {"messages": []}})
    shown("qwen3", row, chat_template_kwargs={"enable_thinkng": False})
    shown("qwen3_5_nothink", REASONED)
    assert "does not use enable_thinkng" in caplog.text and "enable_thinking=True" in caplog.text


@pytest.mark.parametrize(("name", "place"), [("gptoss", 4), ("deepseek_r1_distill", 1)])
def test_a_system_message_that_the_template_drops_is_a_fault(shown, model, name, place):
    row = chat("q", "a", system="Be brief.")
    row["messages"] += [turn("system", "e"), *chat("r", "b")["messages"]]
    with pytest.raises(DataError, match=f"ignores the system message in place {place}.*chatml"):
        shown(name, row)
    assert len(SFTReader([row], model, chat_template="chatml")) == 1


def test_named_templates_load_as_transformers_saves_them(cli, config, tmp_path):
    folder = tiny.write_model(tmp_path / "named")
    (folder / "chat_template.jinja").write_text(tiny.CHATML)
    (folder / "additional_chat_templates").mkdir()
    for name, start in {"tool_use": "{{ tools | tojson }}", "loud": "LOUD"}.items():
        (folder / f"additional_chat_templates/{name}.jinja").write_text(start + tiny.CHATML)
    cli("train", config, f"model_name_or_path={folder}", "max_steps=1")
    for model in (folder, tmp_path / "out/model"):
        reader = SFTReader([chat("q", "a") | {"tools": TOOLS}], model)
        assert json.dumps(TOOLS) in reader.as_text(next(iter(reader)))
        reader = SFTReader([chat("q", "a")], model, chat_template="loud")
        assert "LOUD" in reader.as_text(next(iter(reader)))
    with pytest.raises(ConfigError, match=r"one of the model's \(default, loud, tool_use\)"):
        SFTReader([chat("q", "a")], folder, chat_template="lod")


def test_a_spelled_special_token_is_counted_shown_and_can_be_kept(cli, tmp_path, data):
    folder = tiny.write_tokenizer(tmp_path / "model", specials=["<|box|>"])
    rows = data([chat("q", f"<|box|>{n}<|im_end|>") for n in range(3)])
    words = [rows, "--tokenizer", folder]
    printed = cli("check", *words)
    assert "'keep_special_tokens=<|box|>' (3 rows like this: also lines 2, 3)" in printed
    assert "⟦«<|box|> as text»0«<|im_end|> as text»<|im_end|>⟧" in cli("preview", *words)
    kept = cli("preview", *words, "keep_special_tokens=<|box|>")
    assert "⟦<|box|>0«<|im_end|> as text»<|im_end|>⟧" in kept
    [batch] = SFTReader(rows, folder, keep_special_tokens=["<|box|>"])
    assert (
        batch["labels"][0].tolist().count(tiny.load_tokenizer(folder).token_to_id("<|box|>")) == 3
    )
    assert "Did you mean '<|box|>'" in cli(
        "check", *words, "keep_special_tokens=<box>", exit_code=2
    )


def test_text_that_is_already_rendered_can_keep_all_its_tokens(model, tokenizer):
    text = "<|im_start|>user\nq<|im_end|>"
    [batch] = contents(TextReader([{"text": text}], model, keep_special_tokens="all"))
    ids = tokenizer.encode(text).ids
    assert batch[1][0][: len(ids)] == ids


def test_a_model_that_was_tuned_to_think_is_asked_to(
    cli, config, data, tokenizer, tmp_path, prompts
):
    off = "{% if add_generation_prompt and not enable_thinking %}<think></think>{% endif %}"
    (template := tmp_path / "quiet.jinja").write_text(tiny.FORGETFUL + off)
    rows = data([chat(f"{number}?", "<think>Hm.</think>Yes.") for number in range(2)])
    words = [f"train_dataset_path={rows}", f"chat_template={template}", "do_eval=false"]
    cli("train", config, *words, "max_steps=1")
    asking = ["chat", tmp_path / "out", "--prompt", "q", "--max-new-tokens", 1]
    for more, thinks in (([], True), (["chat_template_kwargs={enable_thinking: false}"], False)):
        cli(*asking, *more)
        assert ("</think>" not in tokenizer.decode(prompts[-1])) == thinks
