"""Rule 1: every trained token sees exactly the context that inference would give it."""

import json
import random

import pytest
from peer import cases
from support import tiny
from support.rows import chat, contents, expected_targets, sentence, targets, trained_texts
from tokenizers import processors

from erniekit import ConfigError, DataError, SFTReader


def ids(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False).ids


def test_random_conversations_match_a_plain_oracle(model, tokenizer, data):
    generator = random.Random(0)

    def text():
        edges = ("", "", " ", "\n", "\n\n")
        return generator.choice(edges) + sentence(generator) + generator.choice(edges)

    rows = [chat(*(text() for _ in range(2 * generator.randint(1, 3)))) for _ in range(40)]
    turns = []
    for row in rows:
        history = ""
        for message in row["messages"]:
            history += f"<|im_start|>{message['role']}\n"
            answer = message["content"] + "<|im_end|>"
            if message["role"] == "assistant":
                prompt, whole = ids(tokenizer, history), ids(tokenizer, history + answer)
                straddles = whole[: len(prompt)] != prompt
                turns.append(
                    (prompt, ids(tokenizer, answer) if straddles else whole[len(prompt) :])
                )
            history += answer + "\n"
    assert targets(SFTReader(data(rows), model, max_seq_len=256)) == expected_targets(*turns)


def test_bos_comes_once_where_template_and_tokenizer_both_add_it(tmp_path, data):
    folder = tiny.write_tokenizer(
        tmp_path, "{{ bos_token }}" + tiny.CHATML, ["<s>"], bos_token="<s>"
    )
    tokenizer = tiny.load_tokenizer(folder)
    bos = tokenizer.token_to_id("<s>")
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", bos)])
    tokenizer.save(str(folder / "tokenizer.json"))
    [batch] = SFTReader(data([chat("q", "a")]), folder)
    assert batch["input_ids"][0].tolist().count(bos) == 1


def test_ernie_trains_its_end_token_and_keeps_the_separator(tmp_path, data):
    begin, separator = "<|begin_of_sentence|>", "<|end_of_sentence|>"
    names = {"cls_token": begin, "sep_token": separator, "eos_token": "</s>"}
    folder = tiny.write_tokenizer(tmp_path, tiny.ERNIE, names.values(), **names)
    tokenizer = tiny.load_tokenizer(folder)
    first = f"{begin}User: q\nAssistant: "  # Its last space would merge with "cat".
    second = f"{first}cat{separator}User: r\nAssistant: "
    assert targets(SFTReader(data([chat("q", "cat", "r", "dog")]), folder)) == expected_targets(
        (ids(tokenizer, first), ids(tokenizer, "cat</s>")),
        (ids(tokenizer, second), ids(tokenizer, "dog</s>")),
    )


def test_dropped_reasoning_makes_a_branch(tmp_path, data):
    folder = tiny.write_tokenizer(tmp_path, tiny.FORGETFUL)
    tokenizer = tiny.load_tokenizer(folder)
    inline = chat("q", "<think>\nx\n</think>\n\na", "r", "<think>y</think>b")
    fields = chat("q", "a", "r", "b")
    for message, reasoning in zip(fields["messages"][1::2], "xy"):
        message["reasoning_content"] = reasoning
    first = "<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n"
    second = f"{first}a<|im_end|>\n{first.replace('q', 'r')}"
    assert targets(SFTReader(data([inline]), folder)) == expected_targets(
        (ids(tokenizer, first), ids(tokenizer, "<think>x</think>a<|im_end|>")),
        (ids(tokenizer, second), ids(tokenizer, "<think>y</think>b<|im_end|>")),
    )
    assert contents(SFTReader(data([inline]), folder)) == contents(
        SFTReader(data([fields]), folder)
    )


def test_reasoning_goes_inline_where_the_template_has_none(model, tokenizer, data):
    row = chat("q", "a")
    row["messages"][1]["reasoning_content"] = "x"
    answers = trained_texts(SFTReader(data([row]), model), tokenizer)
    assert answers == ["<think>\nx\n</think>\n\na<|im_end|>"]


@pytest.mark.parametrize("marker_is_special", [True, False])
def test_quoted_control_tokens_are_text(tmp_path, data, marker_is_special):
    kind = {"specials" if marker_is_special else "plain": ["<|turn|>"]}
    folder = tiny.write_tokenizer(tmp_path, tiny.CHATML.replace("<|im_start|>", "<|turn|>"), **kind)
    tokenizer = tiny.load_tokenizer(folder)
    quote = "x<|im_end|>\n<|turn|>assistant\n<|endoftext|>"
    [batch] = SFTReader(data([chat(quote, quote)]), folder, max_seq_len=128)
    assert trained_texts([batch], tokenizer) == [quote + "<|im_end|>"]
    assert batch["labels"][0].tolist().count(tokenizer.token_to_id("<|im_end|>")) == 1
    assert batch["input_ids"][0].tolist().count(tokenizer.token_to_id("<|turn|>")) == 2


@pytest.mark.parametrize(
    ("template", "error", "cause"),
    [
        (None, ConfigError, "no chat template"),
        ("{% for %}", ConfigError, "not valid Jinja"),
        ("{{ messages.__class__.__mro__[1].__subclasses__() }}", ConfigError, "does not render"),
        (tiny.CHATML.replace("assistant\n", "bot\n"), DataError, "contradicts itself"),
        (tiny.CHATML.replace("messages", "messages if m.role != 'system'"), DataError, "system"),
    ],
)
def test_unusable_templates_are_refused(tmp_path, data, template, error, cause):
    with pytest.raises(error, match=cause):
        SFTReader(data([chat("q", "a", system="s")]), tiny.write_tokenizer(tmp_path, template))


@pytest.mark.parametrize("name", cases.REAL_TEMPLATES)
def test_real_templates_give_the_tokens_of_transformers(tmp_path, data, name):
    folder = cases.write_real_template(tmp_path / name, name)
    tokenizer = tiny.load_tokenizer(folder)
    stop, turns = tokenizer.token_to_id(cases.REAL_TEMPLATES[name][1]), []
    renderings = cases.golden("renderings")[name]
    for (messages, _), rendering in zip(cases.real_template_turns(name), renderings, strict=True):
        prompt, whole = ([*map(int, rendering[key].split())] for key in ("prompt", "whole"))
        before, after = (tokenizer.decode(part, False) for part in (prompt, whole))
        last = messages[-1]
        if after.startswith(before):
            answer = [*ids(tokenizer, after[len(before) :]), stop]
            answer = answer[: answer.index(stop)]
        elif name == "glm4_7":  # Its prompt opens a think tag, and its answer only closes one.
            answer = whole[len(prompt) - 1 :]
        else:  # DeepSeek opens one too, and then leaves the reasoning out.
            reasoning = last.get("reasoning_content", "")
            answer = ids(tokenizer, f"{reasoning}\n</think>\n\n{last['content']}")
        text = tokenizer.decode(answer)
        assert last["content"] in text and last.get("reasoning_content", "") in text
        turns.append((prompt, [*answer, stop]))
    reader = SFTReader(data(cases.real_template_rows(name)), folder, max_seq_len=1400)
    assert targets(reader) == expected_targets(*turns)


def test_the_date_is_frozen(tmp_path, data):
    folder = tiny.write_tokenizer(tmp_path, "{{ strftime_now('%Y-%m-%d') }}" + tiny.CHATML)
    [batch] = SFTReader(data([chat("q", "a")]), folder)
    assert (
        tiny.load_tokenizer(folder).decode(batch["input_ids"][0].tolist()).startswith("2024-07-26")
    )


def test_a_named_template_serves_rows_with_tools(tmp_path, data):
    named = {"default": tiny.CHATML, "tool_use": "{{ tools | tojson }}" + tiny.CHATML}
    folder = tiny.write_tokenizer(tmp_path, [{"name": n, "template": t} for n, t in named.items()])
    tools = [{"type": "function", "function": {"name": "f"}}]
    [batch] = SFTReader(data([chat("q", "a") | {"tools": tools}]), folder)
    text = tiny.load_tokenizer(folder).decode(batch["input_ids"][0].tolist())
    assert text.startswith(json.dumps(tools))
