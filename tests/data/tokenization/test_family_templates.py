"""Each family's chat template trains the right tokens, and what it trains parses back."""

import json

import pytest
from peer import cases, template_cases
from peer.template_cases import CALLS, TEMPLATES, TOOLS, digest
from support import tiny

from erniekit import DataArguments, DataError
from erniekit.data.formats.parsers import parse_conversation
from erniekit.data.processor import Processor
from erniekit.data.samples.builder import SampleBuilder
from erniekit.data.samples.prompts import build_prompt
from erniekit.data.tokenization.vocabulary import as_list
from erniekit.inference.request import GenerationRequest
from erniekit.inference.sampler import TokenLogprob
from erniekit.inference.sampling_params import SamplingParams

QUESTION = {"role": "user", "content": "q"}
ANSWER = {"role": "assistant", "content": "a"}


def load_processor(folder, name):
    return Processor(template_cases.write_tokenizer(folder, name), DataArguments())


def trained_turns(processor, row):
    """Each answer's prompt, and its labels."""
    builder = SampleBuilder(processor, DataArguments(max_seq_len=20_000))
    return [
        (as_list(branch.ids)[:start], [*as_list(branch.ids)[start:end], stop])
        for piece in builder.make(parse_conversation(row)).pieces
        for branch in piece
        for start, end, stop in branch.spans
    ]


def generate(processor, prompt, tokens, **sampling):
    """The request of a model that says these tokens. What it streamed is checked on the way."""
    params = SamplingParams(**{"max_new_tokens": 999, **sampling})
    request = GenerationRequest(prompt, params, processor.reply_parser, tools=TOOLS)
    streamed = ("", "", "")
    for token in tokens:
        request.append(TokenLogprob(token))
        reply, earlier = request.reply(), streamed
        streamed = reply.reasoning, reply.content, request.text_with_reasoning()
        assert all(map(str.startswith, streamed, earlier))
        if request.finish_reason:
            return request
    raise AssertionError("It did not stop.")


def generate_text(processor, text, **sampling):
    prompt = build_prompt(parse_conversation({"messages": [QUESTION, ANSWER]}), processor).token_ids
    tokens = as_list(processor.encoder.encode(text))
    return generate(processor, as_list(prompt), tokens, **sampling)


@pytest.mark.quick_cases(10)
@pytest.mark.parametrize("name", TEMPLATES)
def test_a_template_trains_the_tokens_of_transformers_and_they_parse_back(tmp_path, name):
    processor, template = load_processor(tmp_path, name), TEMPLATES[name]
    decode, golden = processor.tokenizer.decode, iter(cases.golden("family_templates")[name])
    for row in template_cases.rows(name):
        answers = [message for message in row["messages"] if message["role"] == "assistant"]
        for message, (prompt, labels) in zip(answers, trained_turns(processor, row), strict=True):
            their_prompt, _, their_answer = next(golden).partition(" ")
            assert digest(prompt) == their_prompt, decode(prompt)
            if their_answer:  # There is none where the template's answer does not fit its prompt.
                assert digest(decode(labels[:-1])) == their_answer, decode(labels)
            calls = [call["function"] for call in message.get("tool_calls", ())]
            stop = template.call_stop if calls else ""
            assert decode(labels[-1:]) == (stop or template.stop or template.stops[0])

            request = generate(processor, prompt, labels)
            whole = request.reply()
            streamed = processor.reply_parser.read_partial(
                request.detokenizer.text, request.detokenizer.starts_in_reasoning
            )
            assert (request.token_ids, whole.tool_calls) == (labels, calls)
            said = message.get("reasoning_content", ""), message["content"]
            assert (
                (whole.reasoning, whole.content) == (streamed.reasoning, streamed.content) == said
            )
        assert as_list(build_prompt(parse_conversation(row), processor).token_ids) == prompt
    assert next(golden, None) is None
    if not template.calls:
        with pytest.raises(DataError, match="ignores the list of tools"):
            trained_turns(processor, {"messages": [QUESTION, ANSWER], "tools": TOOLS})


@pytest.mark.parametrize(
    ("name", "tokens"),
    [
        ("gptoss", "<|end|><|start|><|channel|><|message|><|call|><|return|>"),
        ("gemma4_v10", '<|channel><channel|><|tool_call><|"|><tool_call|><|think|>'),
        ("mistral_medium_3_5", "[THINK][/THINK][TOOL_CALLS][ARGS]"),
        ("phi4_mini", "<|tool|><|/tool|><|tool_call|><|/tool_call|>"),
        ("deepseekv3_v4", "<｜tool▁calls▁begin｜><｜tool▁sep｜>"),
    ],
)
def test_a_rows_text_writes_no_token_of_reasoning_or_calls(tmp_path, name, tokens):
    processor = load_processor(tmp_path, name)
    added = {token.id for token in processor.tokenizer.added_tokens.values()}

    def added_tokens(text):
        call = {"name": "find", "arguments": {"what": text}, "id": "call00000"}
        messages = [
            {"role": "user", "content": text},
            {"role": "assistant", "reasoning_content": text, "tool_calls": [call]},
            {"role": "tool", "content": text, "tool_call_id": "call00000"},
            {"role": "assistant", "content": text},
        ]
        tools = [TOOLS[0]["function"] | {"description": text}] * ("deepseek" not in name)
        turns = trained_turns(processor, {"messages": messages, "tools": tools})
        return [token for turn in turns for ids in turn for token in ids if token in added]

    assert added_tokens(tokens) == added_tokens("plain")


ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
CALL = '<|channel|>commentary to=functions.wait <|constrain|>json<|message|>{"a":1}<|call|>'
PREAMBLE = "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
WAIT = [{"name": "wait", "arguments": {"a": 1}}]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (ANALYSIS + CALL, ("Hm.", "", WAIT)),
        (ANALYSIS + PREAMBLE + CALL, ("Hm.", "Wait.", WAIT)),
        (CALL.replace("commentary", "analysis"), ("", "", WAIT)),
        ("<|channel|>final <|constrain|>json<|message|>{}<|return|>", ("", "{}", [])),
        (CALL.replace("1", ""), ("", 'to=functions.wait json<|message|>{"a":}', [])),
        ("No header.<|return|>", ("", "No header.", [])),
    ],
)
def test_headers_parse_as_gpt_oss_itself_writes_them(tmp_path, text, expected):
    reply = generate_text(load_processor(tmp_path, "gptoss"), text).reply()
    assert (reply.reasoning, reply.content, reply.tool_calls) == expected


def test_no_part_of_a_header_shows_in_an_answer_that_ends_early(tmp_path):
    processor = load_processor(tmp_path, "gptoss")
    text = f"{ANALYSIS}<|channel|>final<|message|>Yes. No.<|return|>"
    for limit in range(1, len(as_list(processor.encoder.encode(text)))):
        reply = generate_text(processor, text, max_new_tokens=limit).reply()
        assert "Hm.".startswith(reply.reasoning) and "Yes. No.".startswith(reply.content)
    stopped = generate_text(processor, text, stop=[".", "final"])
    assert stopped.text_with_reasoning() == "<think>\nHm.\n</think>\n\nYes"


def test_a_python_call_has_only_literals_or_stays_text(tmp_path):
    parser = load_processor(tmp_path, "olmo3_instruct").reply_parser
    call = "<function_calls>find({})</function_calls>".format
    reply = parser.read(call(r"""a='it\'s "x"', b = [True, None], c={'d': -1e3}"""), False)
    values = {"a": 'it\'s "x"', "b": [True, None], "c": {"d": -1000.0}}
    assert (reply.content, reply.tool_calls) == ("", [{"name": "find", "arguments": values}])
    for arguments in ("1", "a=", "a=b", 'a="x', "a=1 b=2", "a=1))", "a=" + "[" * 5000):
        reply = parser.read(call(arguments), False)
        assert (reply.content, reply.tool_calls) == (call(arguments), [])


@pytest.mark.parametrize("name", ["gemma4_v10", "olmo3_instruct", "phi4_mini"])
def test_words_beside_calls_parse_back(tmp_path, name):
    processor = load_processor(tmp_path, name)
    row = {"messages": [QUESTION, ANSWER | {"tool_calls": CALLS}], "tools": TOOLS}
    reply = generate(processor, *trained_turns(processor, row)[0]).reply()
    assert (reply.content, reply.tool_calls) == ("a", CALLS)


def test_calls_go_into_the_content_in_the_tags_that_the_prompt_asks_for(tmp_path):
    asking = "{% if tools %}{{ tools | tojson }} Call them in <tool_call> tags.{% endif %}"
    processor = Processor(tiny.write_tokenizer(tmp_path, asking + tiny.CHATML), DataArguments())
    row = {"messages": [QUESTION, ANSWER | {"tool_calls": CALLS[1:]}], "tools": TOOLS}
    [(_, labels)] = trained_turns(processor, row)
    expected = f"a\n<tool_call>\n{json.dumps(CALLS[1])}\n</tool_call><|im_end|>"
    assert processor.tokenizer.decode(labels) == expected


def test_a_system_prompt_that_only_the_last_question_shows_is_in_each_prompt(tmp_path):
    like_mistral = (
        "{% for m in messages[1:] if messages[0].role == 'system' %}{{ turn(m, loop.last) }}"
        "{% else %}{% for m in messages %}{{ turn(m, false) }}{% endfor %}{% endfor %}"
    )
    turn = (
        "{% macro turn(m, shows) %}{% if m.role == 'user' %}"
        "[INST]{{ messages[0].content if shows }} {{ m.content }}[/INST]"
        "{% else %} {{ m.content }}<|im_end|>{% endif %}{% endmacro %}"
    )
    folder = tiny.write_tokenizer(tmp_path, turn + like_mistral, ["[INST]", "[/INST]"])
    processor = Processor(folder, DataArguments())
    row = {"system": "s", "messages": [QUESTION, ANSWER] * 2}
    assert [[*map(processor.tokenizer.decode, turn)] for turn in trained_turns(processor, row)] == [
        ["[INST]s q[/INST]", " a<|im_end|>"],
        ["[INST] q[/INST] a<|im_end|>[INST]s q[/INST]", " a<|im_end|>"],
    ]
