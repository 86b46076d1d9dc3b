"""`erniekit serve` in a real process on loopback, with OpenAI's own client."""

import contextlib
import json
import re
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import httpx
import numpy as np
import openai
import pydantic
import pytest
import safetensors.numpy
from PIL import Image
from support import images, models, tiny
from support.pupil import CALL, KNOWN, SYSTEM, TOOL
from support.rows import chained_schema
from support.running import finish, start

from erniekit import Engine
from erniekit.data.tokenization.vocabulary import as_list
from erniekit.inference.server import OriginPolicy

HEAD = "POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer key\r\n"


@contextlib.contextmanager
def serving(*words):
    process = start("serve", *words, "--port", 0, "--api-key", "key")
    try:
        found = next(
            filter(None, (re.search(r"http://127.0.0.1:\d+/v1", s) for s in process.stdout))
        )
        direct = openai.DefaultHttpxClient(trust_env=False)
        yield (
            openai.OpenAI(base_url=found[0], api_key="key", max_retries=0, http_client=direct),
            process,
        )
    finally:
        process.send_signal(signal.SIGTERM)
        finish(process, timeout=60)


@pytest.fixture(scope="module")
def client(pupil):
    with serving(pupil) as (client, _):
        yield client


def ask(client, text, **options):
    messages = [{"role": "user", "content": text}] if isinstance(text, str) else text
    return client.chat.completions.create(model="any", messages=messages, **options)


def post(client, content, path="chat/completions", method="POST", **headers):
    url, headers = f"{client.base_url}{path}", {"Authorization": "Bearer key", **headers}
    return httpx.request(method, url, content=content, headers=headers, trust_env=False)


def test_a_completion_has_its_answer_and_usage(client, pupil, tokenizer):
    [model] = client.models.list()
    assert model.id == pupil.name == client.models.retrieve(model.id).id
    whole = ask(
        client, [{"role": "user", "content": [{"type": "text", "text": "red?"}]}], n=1, user="u"
    )
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == ("yes", "stop")
    turns = (f"system\n{SYSTEM}<|im_end|>", "user\nred?<|im_end|>", "assistant")
    prompt = "".join(f"<|im_start|>{turn}\n" for turn in turns)
    counts = [len(tokenizer.encode(text)) for text in (prompt, "yes<|im_end|>")]
    assert [whole.usage.prompt_tokens, whole.usage.completion_tokens] == counts
    assert ask(client, "sum?", max_tokens=2).choices[0].finish_reason == "length"
    assert ask(client, "sum?", stop=[" is"]).choices[0].message.content == "=1+2"


@pytest.mark.slow
def test_images_come_as_data_uris_and_never_from_the_servers_files(tmp_path):
    folder, [name] = (
        images.write_model(tmp_path / "model", "qwen3_vl"),
        images.draw_files(tmp_path, 1),
    )
    noise = Image.fromarray(np.random.RandomState(0).randint(0, 256, (1200, 1200, 3), np.uint8))

    def showing(url):
        parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "q"}]
        return [{"role": "user", "content": parts}]

    asked = [showing(images.data_uri(image)) for image in (images.drawn(0), images.drawn(1), noise)]
    expected = [answer.text for answer in Engine(folder).generate(asked, max_new_tokens=8)]
    with serving(folder, "download_images=true") as (client, _):
        answers = [ask(client, row, max_tokens=8).choices[0].message.content for row in asked]
        assert answers == expected and len(set(answers)) > 1
        for outside in (
            str(tmp_path / name),
            f"file://{tmp_path / name}",
            f"{client.base_url}models",
        ):
            with pytest.raises(openai.BadRequestError, match="as a data URI"):
                ask(client, showing(outside))
        [large] = showing(images.data_uri(Image.new("1", (7000, 8000))))
        with pytest.raises(openai.BadRequestError, match="56,000,000 pixels"):
            ask(client, [large])
        with pytest.raises(openai.BadRequestError, match="no known format"):
            ask(client, showing("data:image/png;base64,AAAA"))


def test_streamed_chunks_add_up_to_the_answer(client):
    *chunks, last = ask(client, "hi?", stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == KNOWN["hi?"]
    assert chunks[-1].choices[0].finish_reason == "stop" and last.usage == ask(client, "hi?").usage


def test_reasoning_is_apart_from_the_answer(client):
    message = ask(client, "why?").choices[0].message
    assert (message.reasoning_content, message.content) == ("hm so", "Because.")
    deltas = [chunk.choices[0].delta.to_dict() for chunk in ask(client, "why?", stream=True)]
    texts = [
        "".join(delta.get(key, "") for delta in deltas) for key in ("reasoning_content", "content")
    ]
    assert texts == ["hm so", "Because."]


@pytest.mark.parametrize("streams", [False, True])
def test_a_tool_call_and_its_result_lead_to_an_answer(client, streams):
    messages = [{"role": "user", "content": "where?"}]
    if streams:
        with client.chat.completions.stream(model="m", messages=messages, tools=[TOOL]) as stream:
            [choice] = stream.get_final_completion().choices
    else:
        [choice] = ask(client, messages, tools=[TOOL]).choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", "Wait.")
    assert {"name": call.function.name, "arguments": json.loads(call.function.arguments)} == CALL
    messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": "mat"}]
    assert ask(client, messages, tools=[TOOL]).choices[0].message.content == "On the mat."


def test_32_clients_at_once_get_what_they_get_alone(client):
    def answer(number):
        drawn = {"temperature": 1.5, "seed": number} if number % 2 else {"temperature": 0}
        asking = {"max_tokens": 10 + number, "stream": number % 3 == 0, **drawn}
        reply = ask(client, f"{'the cat ' * number}{number}?", **asking)
        parts = (
            [c.choices[0].delta for c in reply] if asking["stream"] else [reply.choices[0].message]
        )
        return "".join(part.content or "" for part in parts)

    with ThreadPoolExecutor(32) as threads:
        together = list(threads.map(answer, range(32)))
    assert together == list(map(answer, range(32))) and len(set(together)) > 8


class Pet(pydantic.BaseModel):
    pet: Literal["dog", "cow"]
    age: int = pydantic.Field(ge=0, le=20)


def test_a_response_format_is_enforced_whole_and_streamed(client):
    request = {"model": "m", "messages": [{"role": "user", "content": "form?"}]}
    whole = client.chat.completions.parse(**request, response_format=Pet)
    with client.chat.completions.stream(**request, response_format=Pet) as stream:
        streamed = stream.get_final_completion()
    assert whole.choices[0].message.parsed == streamed.choices[0].message.parsed
    assert isinstance(whole.choices[0].message.parsed, Pet)
    with pytest.raises(openai.LengthFinishReasonError):
        client.chat.completions.parse(**request, response_format=Pet, max_tokens=5)
    in_json_mode = ask(client, "form?", response_format={"type": "json_object"})
    assert in_json_mode.choices[0].message.content == KNOWN["form?"]
    for field in ({"guided_choice": ["cat", "dog"]}, {"structured_outputs": {"regex": "cat|dog"}}):
        assert ask(client, "red?", extra_body=field).choices[0].message.content in ("cat", "dog")


def test_a_forced_call_follows_its_tools_schema(client, tokenizer):
    tools = [TOOL, openai.pydantic_function_tool(Pet)]
    without_thinking = {"logit_bias": {tokenizer.token_to_id("h"): -100}, "max_tokens": 200}
    named = {"type": "function", "function": {"name": "Pet"}}
    for given, choice in ((tools, named), (tools[1:], "required")):
        options = {"tools": given, "tool_choice": choice, "parallel_tool_calls": False}
        [answer] = ask(client, "red?", **options, **without_thinking).choices
        [call] = answer.message.tool_calls
        assert (answer.finish_reason, answer.message.content) == ("tool_calls", None)
        assert call.function.name == "Pet" and Pet.model_validate_json(call.function.arguments)


def test_n_answers_and_their_logprobs_are_the_engines_whole_and_streamed(client, pupil):
    drawn = {"n": 3, "temperature": 2.0, "seed": 1, "top_logprobs": 2, "frequency_penalty": 0.5}
    expected = Engine(pupil).generate(["hi?"], max_new_tokens=9, **drawn)
    whole = ask(client, "hi?", logprobs=True, max_tokens=9, **drawn)
    chunks = list(ask(client, "hi?", logprobs=True, max_tokens=9, stream=True, **drawn))
    assert whole.usage.completion_tokens == sum(len(answer.logprobs) for answer in expected)
    assert len({answer.text for answer in expected}) > 1
    for choice, answer in zip(whole.choices, expected, strict=True):
        entries = choice.logprobs.content
        assert choice.message.content == answer.text
        assert b"".join(bytes(e.bytes) for e in entries).decode(errors="replace") == answer.text
        found = [[e.logprob, *(other.logprob for other in e.top_logprobs)] for e in entries]
        ours = [
            [t.logprob, *dict(t.top).values()] for t in answer.logprobs[: len(answer.token_ids)]
        ]
        np.testing.assert_allclose(found, ours, atol=1e-3)
        parts = [c.choices[0] for c in chunks if c.choices[0].index == choice.index]
        assert "".join(part.delta.content or "" for part in parts) == answer.text
        streamed = [e.bytes for part in parts if part.logprobs for e in part.logprobs.content]
        assert streamed == [entry.bytes for entry in entries]
        assert [part.finish_reason for part in parts if part.finish_reason] == [
            answer.finish_reason
        ]
    entries = ask(client, "why?", logprobs=True).choices[0].logprobs.content
    assert "".join(entry.token for entry in entries) == "Because."


def test_a_text_completion_continues_texts_and_token_ids(client, pupil, tokenizer):
    def complete(prompt, **options):
        return client.completions.create(model="m", prompt=prompt, **options)

    ids = as_list(Engine(pupil).encode("hi?").token_ids)
    [choice] = complete(ids, logprobs=1, max_tokens=30).choices
    assert (choice.text, choice.finish_reason) == (KNOWN["hi?"], "stop")
    assert choice.logprobs.tokens[0] == "bytes:\\xe4" and choice.logprobs.tokens[-1] == "<|im_end|>"
    texts = ["the cat", "red 猫 sat"]
    whole = complete(texts, n=2, max_tokens=3, echo=True, logprobs=0)
    assert whole.usage.prompt_tokens == sum(len(tokenizer.encode(text)) for text in texts)
    chunks = list(complete(texts, n=2, max_tokens=3, echo=True, logprobs=0, stream=True))
    loaded = models.load(pupil / "model")
    for choice, text in zip(whole.choices, np.repeat(texts, 2), strict=True):
        parts = [c.choices[0] for c in chunks if c.choices[0].index == choice.index]
        assert "".join(part.text for part in parts) == choice.text and choice.text.startswith(text)
        ids = tokenizer.encode(text).ids
        rows = models.logits(loaded, ids).astype(float)
        expected = (rows - np.logaddexp.reduce(rows, 1, keepdims=True))[
            range(len(ids) - 1), ids[1:]
        ]
        first, *scored = choice.logprobs.token_logprobs[: len(ids)]
        assert first is None and choice.logprobs.text_offset[len(ids)] == len(text)
        np.testing.assert_allclose(scored, expected, atol=1e-3)
    [only_scored] = complete("the cat", max_tokens=0, echo=True, logprobs=0).choices
    assert only_scored.text == "the cat" and len(only_scored.logprobs.tokens) == 4
    assert complete("a", max_tokens=0).choices[0].text == ""
    assert complete("a<|im_end|>", max_tokens=1).usage.prompt_tokens == len("a<|im_end|>")
    assert complete("a", extra_body={"guided_regex": "[0-9]{2}"}).choices[0].text.isdecimal()
    for prompt, options in (
        ("", {}),
        ([999], {}),
        ([], {}),
        (7, {}),
        (["a"] * 200, {}),
        ("a", {"suffix": "b"}),
    ):
        with pytest.raises(openai.BadRequestError):
            complete(prompt, **options)


def test_health_needs_no_key(client):
    url = client.base_url.copy_with(path="/health")
    assert httpx.get(str(url), trust_env=False).status_code == 200
    for path in ("completions", "chat/completions"):
        assert post(client, asking(), path, Authorization="").status_code == 401


def asking(content="q", role="user", **others):
    return json.dumps({"messages": [{"role": role, "content": content}], **others})


def with_schema(schema):
    return asking(response_format={"type": "json_schema", "json_schema": {"schema": schema}})


BAD = {
    "no JSON": ("{", 400, "not valid JSON"),
    "no object": ("[]", 400, "no JSON object"),
    "not text": (b'{"a": "\xff"}', 400, "0xff"),
    "deep": ("[" * 100_000, 400, "nests deeper"),
    "no messages": ("{}", 400, "messages"),
    "role": (asking(role="boss"), 400, "'boss' is unknown"),
    "last": (asking(role="assistant"), 400, "last message is the assistant's"),
    "empty": (asking(""), 400, "empty"),
    "image": (asking([{"type": "image_url", "image_url": {"url": "data:,"}}]), 400, "image"),
    "temperature": (asking(temperature=-1), 400, "temperature"),
    "type": (asking(max_tokens="9"), 400, "max_tokens"),
    "stop": (asking(stop=[7]), 400, "stop"),
    **{
        name: (asking(**{name: value}), 400, "not supported")
        for name, value in {
            "guided_grammar": "start: /a/",
            "best_of": 2,
            "do_sample": False,
            "echo": True,
            "prompt": "a",
            "Temperature": 1,
            "json_schema": {"type": "object"},
            "grammar": 'root ::= "a"',
            "repeat_penalty": 1.1,
            "min_tokens": 5,
            "stop_token_ids": [1],
            "skip_special_tokens": False,
            "reasoning_effort": "low",
        }.items()
    },
    "tool": (asking(tools=[{}]), 400, "has no name"),
    "n": (asking(n=10**9), 400, "n: Input should be less than or equal to 128"),
    "n choices": (asking(n=99, guided_choice=[*"abcdefghijk"]), 400, "At most 1,000 choices"),
    "no choices": (asking(guided_choice=[]), 400, "at least one choice"),
    "forced": (asking(tool_choice="required"), 400, "there are no tools"),
    "allowed": (asking(tool_choice={"type": "allowed_tools"}), 400, "tool_choice"),
    "bias": (asking(logit_bias={"999": 1}), 400, "999 is no token id"),
    "bias text": (asking(logit_bias={"cat": 1}), 400, "logit_bias"),
    "penalty": (asking(presence_penalty=3), 400, "presence_penalty"),
    "format": (asking(response_format={"type": "yaml"}), 400, "response_format.type"),
    "no schema": (asking(response_format={"type": "json_schema"}), 400, "Give the schema"),
    "outputs": (asking(structured_outputs={"grammar": "a"}), 400, "structured_outputs.grammar"),
    "two": (asking(guided_regex="a", guided_choice=["a"]), 400, "one constraint"),
    "file": (asking(guided_json="config.json"), 400, "not valid JSON"),
    "keyword": (
        with_schema({"type": "array", "uniqueItems": True}),
        400,
        "response_format: It cannot",
    ),
    "huge schema": (with_schema({"enum": list(range(300_000))}), 400, "100,000 characters"),
    "long chain": (with_schema(chained_schema(2500)), 400, "too deeply nested"),
    "long": (asking("x" * 5000), 400, "maximum context length is 4,096"),
    "longer": (asking("x" * 2_000_000), 400, "far more than"),
    "long answer": (asking(max_tokens=4090), 400, "4,090 more"),
    "large": (asking("x" * (5 << 20)), 413, "4 MiB"),
    "large in chunks": ((b"x" * (1 << 20) for _ in range(5)), 413, "4 MiB"),
}


def test_bad_requests_get_openais_errors(client):
    for name, (content, status, words) in BAD.items():
        response = post(client, content)
        error = response.json()["error"]
        assert (response.status_code, [*error]) == (status, ["message", "type", "param", "code"]), (
            name
        )
        assert words in error["message"], name
    assert post(client, "{}", "responses").status_code == 404
    assert "chat/completions" in post(client, None, method="GET").json()["error"]["message"]
    for call in (lambda other: other.models.list(), lambda other: ask(other, "red?")):
        with pytest.raises(openai.AuthenticationError):
            call(client.with_options(api_key="other"))
    assert ask(client, "red?").choices[0].message.content == "yes"


def test_neutral_values_of_unsupported_fields_are_accepted(client):
    idle = {"guided_json": None, "min_tokens": 0, "repeat_penalty": 1, "trace_id": "a"}
    assert ask(client, "red?", stop="", extra_body=idle).choices[0].message.content == "yes"
    cut_off = {"role": "assistant", "content": "<think>hm", "parsed": {"a": 1}}
    turns = [{"role": "user", "content": "why?"}, cut_off, {"role": "user", "content": "red?"}]
    assert ask(client, turns, max_tokens=1).usage.completion_tokens == 1


def test_web_pages_are_refused(client):
    port = client.base_url.port
    statuses = {
        200: [
            {"Host": f"localhost:{port}"},
            {"Host": "[::1]"},
            {"Origin": f"http://localhost:{port}"},
        ],
        403: [
            *(
                {"Host": host}
                for host in ("a.example", "127.0.0.1.a.example", "a.example@localhost")
            ),
            *({"Origin": page} for page in ("https://a.example", "null", "http://localhost:1")),
            {"Host": f"a.example:{port}", "Origin": f"http://a.example:{port}"},
        ],
    }
    for status, cases in statuses.items():
        for headers in cases:
            assert post(client, asking(max_tokens=1), **headers).status_code == status, headers
            assert post(client, None, "models", "GET", **headers).status_code == status
    OriginPolicy(True, {"a.example"}).check({"host": "a.example", "origin": "https://A.example"})


def test_text_cannot_write_a_control_token(client):
    counts = [ask(client, text, max_tokens=1).usage.prompt_tokens for text in ("a", "a<|im_end|>")]
    assert counts[1] - counts[0] == len("<|im_end|>")


def write_endless(folder, context=1 << 20):
    """Its only end token is one that it has no logit for."""
    tiny.write_model(folder, max_position_embeddings=context, eos_token_id=None, has_head=True)
    plain = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    return tiny.write_tokenizer(
        folder, plain, [f"<{n}>" for n in range(99)], ["[NEW]"], eos_token="<98>"
    )


def test_an_answer_may_fill_the_context_and_a_failed_one_fails_alone(tmp_path, tokenizer):
    folder = write_endless(tmp_path / "endless", context=700)
    weights = safetensors.numpy.load_file(folder / "model.safetensors")
    weights["model.embed_tokens.weight"][
        tokenizer.token_to_id("§".encode()[1:].decode("latin-1"))
    ] = np.nan
    weights["lm_head.weight"][100:] = weights["lm_head.weight"][0]  # It never writes that token.
    safetensors.numpy.save_file(weights, folder / "model.safetensors")
    with serving(folder) as (client, _):
        with pytest.raises(openai.InternalServerError, match="not finite"):
            ask(client, "§")
        with pytest.raises(openai.APIError, match="not finite"):
            list(ask(client, "§", stream=True))
        assert ask(client, "q").usage.total_tokens == 700
        with pytest.raises(openai.BadRequestError, match="This model cannot call tools"):
            ask(client, "q", tools=[TOOL])
        for beyond_the_embeddings in (
            {"prompt": "a", "extra_body": {"guided_choice": ["[NEW] b", "c"]}},
            {"prompt": "a [NEW] b", "echo": True, "logprobs": 0, "max_tokens": 0},
        ):
            with pytest.raises(openai.BadRequestError, match="embeddings"):
                client.completions.create(model="any", **beyond_the_embeddings)
        with pytest.raises(openai.BadRequestError, match="logprobs, and the limit"):
            client.completions.create(model="any", prompt=[[1] * 600] * 20, echo=True, logprobs=20)


@pytest.mark.slow
def test_stalled_clients_are_counted_and_timed_out(model):
    with serving(model, "--batch-size", 1, "--max-queue", 1) as (client, _):
        stalled = []
        for sent in (*[f"{HEAD}Content-Length: 9\r\n\r\n{{"] * 3, HEAD, ""):
            stalled.append(
                socket.create_connection((client.base_url.host, client.base_url.port), 60)
            )
            stalled[-1].sendall(sent.encode())
            time.sleep(0.2)
        heard = []
        for connection in stalled:
            with connection, contextlib.suppress(ConnectionResetError):
                heard.append(connection.recv(12)[9:])
        assert list(filter(None, heard)) == [b"408", b"408", b"429"]
        assert ask(client, "q", max_tokens=1).usage.completion_tokens == 1


def test_a_full_queue_refuses_and_a_client_that_leaves_frees_its_place(tmp_path):
    folder = write_endless(tmp_path / "endless")

    def soon(client, status):
        deadline = time.monotonic() + 60
        while post(client, asking(max_tokens=1)).status_code != status:
            assert time.monotonic() < deadline

    with serving(folder, "--batch-size", 1, "--max-queue", 1) as (client, process):
        running = ask(client, "a", stream=True, max_tokens=1_000_000)
        next(running), next(running)
        with socket.create_connection((client.base_url.host, client.base_url.port)) as waiting:
            body = asking(max_tokens=1_000_000)
            head = f"{HEAD}Content-Length: {len(body)}"
            waiting.sendall(f"{head}\r\n\r\n{body}".encode())
            time.sleep(1)
            with pytest.raises(openai.RateLimitError):
                ask(client, "c", timeout=30)
            running.close()
        soon(client, 200)

        last = ask(client, "a", stream=True, max_tokens=1_000_000)
        process.send_signal(signal.SIGINT)
        with pytest.raises(openai.APIError, match="shutting down"):
            list(last)


def test_a_port_in_use_and_an_empty_key_are_refused_before_loading(cli, model):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        printed = cli("serve", model, "--port", taken.getsockname()[1], exit_code=2)
    assert "Address already in use" in printed and "Loading" not in printed
    assert "key is empty" in cli("serve", model, "--api-key", "", exit_code=2)
