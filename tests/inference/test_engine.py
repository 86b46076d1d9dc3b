"""`erniekit.Engine`, and `chat` on the same model."""

import io
import json
import os
import pty
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.numpy
from support.pupil import AGENT, CALL, KNOWN, SYSTEM, TOOL
from support.rows import chat
from support.running import ERNIEKIT

from erniekit import ConfigError, DataError, Engine, ErnieKitError
from erniekit.commands.chat import ChatSession
from erniekit.inference.engine import EngineConfig, PromptTooLong
from erniekit.inference.sampling_params import SamplingParams
from erniekit.inference.targets import ModelLoader, Target


@pytest.fixture(scope="module")
def engine(pupil):
    return Engine(pupil, device="cpu", batch_size=4)


def test_generate_takes_texts_messages_and_rows(engine, tokenizer):
    asking = {"messages": AGENT["messages"][:1], "tools": [TOOL]}
    *plain, thinking, calling = engine.generate(
        [
            "red?",
            chat("sat?")["messages"],
            {"instruction": "hi?", "output": "unseen"},
            "why?",
            asking,
        ]
    )
    assert [answer.text for answer in plain] == [KNOWN[key] for key in ("red?", "sat?", "hi?")]
    assert plain[0].token_ids == tokenizer.encode("yes").ids and plain[0].finish_reason == "stop"
    assert (thinking.reasoning, thinking.text) == ("hm so", "Because.")
    assert (calling.content, calling.tool_calls) == ("Wait.", [CALL])


def test_answers_stop_at_limits_and_a_closed_stream_is_aborted(engine):
    assert engine.generate(["sum?"], stop=" is")[0].text == "=1+2"
    [cut] = engine.generate(["sum?"], max_new_tokens=2)
    assert (cut.text, cut.finish_reason) == ("=1", "length")
    pieces = list(engine.stream("hi?"))
    assert "".join(pieces) == KNOWN["hi?"] and pieces[0] == "你"
    next(abandoned := engine.stream("form?"))
    assert engine.generate(["red?"])[0].text == "yes"
    abandoned.close()
    assert not engine._scheduler


def test_threads_can_share_an_engine(engine):
    with ThreadPoolExecutor(6) as threads:
        answers = threads.map(lambda key: engine.generate([key])[0].text, [*KNOWN] * 3)
    assert list(answers) == [*KNOWN.values()] * 3


def test_wrong_arguments_are_named(engine):
    with pytest.raises(TypeError, match="list of prompts"):
        engine.generate("red?")
    with pytest.raises(DataError, match="Prompt 2: The prompt is empty"):
        engine.generate(["red?", " "])
    with pytest.raises(ConfigError, match="Did you mean 'temperature'"):
        engine.generate(["red?"], temprature=1)


def test_a_prompt_beyond_the_context_is_refused(engine):
    words = r"Prompt 2: The prompt has 5,\d+ tokens, and the model reads 4,096"
    with pytest.raises(DataError, match=words):
        engine.generate(["red?", "x" * 5000])
    with pytest.raises(DataError, match="the model reads 4,096"):
        next(engine.stream("x" * 5000))
    assert not engine._scheduler


def test_prompts_are_checked_before_the_weights_load(pupil):
    notes = []
    loader = ModelLoader(Target.from_path(pupil, {}), notes.append)
    engine = Engine.from_loader(loader, EngineConfig(max_model_len=500))
    length = engine.check_length(prompt := engine.encode("red?"))
    assert engine.check_length(prompt, 500 - length) == length
    with pytest.raises(PromptTooLong):
        engine.check_length(prompt, 501 - length)
    assert not any("Loading" in note for note in notes)


def test_a_loaded_model_answers_as_its_path_does(engine, pupil):
    loader = ModelLoader(Target.from_path(pupil, {"device": "cpu"}))
    loaded = Engine.from_model(loader.load(merge_adapter=True), loader.processor, loader.runtime)
    rows = [*KNOWN, chat("red?", "unseen")]
    assert loaded.generate(rows) == engine.generate(rows)


def test_submitted_requests_step_together_until_one_is_aborted(engine):
    kept, aborted = engine.build_requests(engine.encode("sum?"), SamplingParams(n=2))
    with engine.computing():
        engine.submit(kept)
        engine.submit(aborted)
        assert engine.step() == [kept, aborted]
        engine.abort(aborted)
        while not kept.finish_reason:
            assert engine.step() == [kept]
    assert kept.reply().text == KNOWN["sum?"] and not aborted.finish_reason


def test_a_token_beyond_the_vocabulary_is_refused(engine):
    prompt = engine.encode("red?")._replace(token_ids=(1 << 20).to_bytes(4, sys.byteorder))
    with pytest.raises(ConfigError, match="token id 1048576"):
        engine.build_requests(prompt, SamplingParams())


def test_a_chat_session_keeps_its_history_and_prints_nothing(pupil, capsys):
    session, pieces = ChatSession(pupil, tools=[TOOL], device="cpu"), []
    with pytest.raises(DataError, match="empty"):
        session.send(" ")
    assert session.send("where?").tool_calls == [CALL] and len(session.pending_calls) == 1
    with pytest.raises(TypeError, match="1 tool result"):
        session.send("mat", "rug")
    assert session.send("mat", on_text=pieces.append).text == "".join(pieces) == "On the mat."
    assert [m.role for m in session.messages] == ["user", "assistant", "tool", "assistant"]
    assert capsys.readouterr() == ("", "")


def test_an_adapter_answers_alike_merged_and_unmerged(cli, config, model, tmp_path):
    cli("train", config, "fine_tuning=LoRA", "learning_rate=3e-2")
    engines = [Engine(tmp_path / "out"), Engine(config, merge_adapter=False), Engine(model)]
    merged, unmerged, base = (e.generate([*KNOWN], max_new_tokens=8) for e in engines)
    assert merged == unmerged != base


def test_chat_has_the_system_prompt_and_tools_of_the_rows(
    cli, config, data, tmp_path, prompts, tokenizer
):
    def asked(*words):
        printed = cli("chat", *words, "--prompt", "q", "--max-new-tokens", 1)
        return printed, tokenizer.decode(prompts[-1])

    rows = data([AGENT | {"system": SYSTEM}, chat("a", "b", system=SYSTEM) | {"tools": [TOOL]}])
    common = ["chat_template=chatml", "max_steps=1", "max_seq_len=512", "save_steps=1"]
    cli("train", config, f"train_dataset_path={rows}", *common)
    cli("export", tmp_path / "out", "--include-prompts")
    for target in ("out", "out/checkpoint-1", "out/export"):
        printed, prompt = asked(tmp_path / target)
        assert SYSTEM in printed and "tools: find" in printed
        assert prompt.startswith(f"system\n{SYSTEM}") and '"find"' in prompt
    assert asked(tmp_path / "out", "--system", "", "--tools", "")[1].startswith("user\nq")

    cli("train", config, f"output_dir={tmp_path}/mixed", *common)
    printed, prompt = asked(tmp_path / "mixed")
    assert "differed in their system prompts" in printed and prompt.startswith("user\nq")


def test_chat_asks_for_a_tools_result(cli, pupil, tmp_path, monkeypatch):
    (tmp_path / "tools.json").write_text(json.dumps([TOOL], indent=2))
    monkeypatch.setattr("sys.stdin", io.StringIO("where?\nmat\n"))
    printed = cli("chat", pupil, "--tools", tmp_path / "tools.json")
    assert "</tool_call>\nOn the mat.\n" in printed
    assert "--tools: " in cli("chat", pupil, "--tools", "[{}]", exit_code=2)


def test_fenced_lines_are_one_message(cli, pupil, monkeypatch, prompts, tokenizer):
    monkeypatch.setattr("sys.stdin", io.StringIO('"""\none\n\n two\n"""\n'))
    cli("chat", pupil, "--max-new-tokens", 1)
    assert [tokenizer.decode(ids).partition("user\n")[2] for ids in prompts] == [
        "one\n\n two\nassistant\n"
    ]


@pytest.mark.slow
def test_a_paste_at_a_terminal_is_one_message(pupil):
    ours, theirs = pty.openpty()
    command = [*ERNIEKIT, "chat", pupil, "--max-new-tokens", "1"]
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs) as process:
        shown = b""
        try:
            for turn, typed in enumerate((b"one\ntwo\n\nthree\n", b"\x04"), 1):
                while shown.count(b"> ") < turn:
                    shown += os.read(ours, 1000)
                os.write(ours, typed)
            assert process.wait(60) == 0
        finally:
            process.kill()
    os.write(theirs, b"end")
    while not shown.endswith(b"end"):
        shown += os.read(ours, 1000)
    assert shown.count(b"> ") == 2


def test_logits_that_are_not_finite_are_an_error_everywhere(cli, model, data, tmp_path):
    folder = shutil.copytree(model, tmp_path / "damaged")
    weights = safetensors.numpy.load_file(folder / "model.safetensors")
    weights["model.layers.1.mlp.down_proj.weight"][0, 0] = float("nan")
    safetensors.numpy.save_file(weights, folder / "model.safetensors")
    rows, output = data([{"prompt": "q", "completion": "a"}]), tmp_path / "a.jsonl"
    for words in (
        ["predict", folder, rows, "-o", output],
        ["chat", folder, "--prompt", "q"],
        ["eval", folder, f"eval_dataset_path={rows}"],
    ):
        assert "output is not finite" in cli(*words, exit_code=1)
    assert not output.exists()
    with pytest.raises(ErnieKitError, match="not finite"):
        Engine(folder).generate(["q"])
