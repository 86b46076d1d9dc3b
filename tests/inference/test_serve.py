"""`erniekit serve` in a real process on loopback, with OpenAI's own client."""

import contextlib
import json
import re
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import openai
import pytest
from PIL import Image
from support import pictures, tiny
from support.pupil import CALL, KNOWN, SYSTEM, TOOL
from support.running import finish, start

from erniekit import Engine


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


def post(client, content, path="chat/completions", method="POST"):
    url, headers = f"{client.base_url}{path}", {"Authorization": "Bearer key"}
    return httpx.request(method, url, content=content, headers=headers, trust_env=False)


def test_an_answer_with_its_usage(client, pupil, tokenizer):
    [model] = client.models.list()
    assert model.id == str(pupil) == client.models.retrieve(model.id).id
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
def test_pictures_come_as_data_uris_and_never_from_the_servers_files(tmp_path):
    folder, [name] = (
        pictures.write_model(tmp_path / "model", "qwen3_vl"),
        pictures.draw_files(tmp_path, 1),
    )
    noise = Image.fromarray(np.random.RandomState(0).randint(0, 256, (1200, 1200, 3), np.uint8))

    def showing(url):
        parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "q"}]
        return [{"role": "user", "content": parts}]

    asked = [
        showing(pictures.data_uri(one)) for one in (pictures.drawn(0), pictures.drawn(1), noise)
    ]
    expected = [answer.text for answer in Engine(folder).generate(asked, max_new_tokens=8)]
    with serving(folder, "download_images=true") as (client, _):
        answers = [ask(client, one, max_tokens=8).choices[0].message.content for one in asked]
        assert answers == expected and len(set(answers)) > 1
        for outside in (
            str(tmp_path / name),
            f"file://{tmp_path / name}",
            f"{client.base_url}models",
        ):
            with pytest.raises(openai.BadRequestError, match="as a data URI"):
                ask(client, showing(outside))
        with pytest.raises(openai.BadRequestError, match="no known format"):
            ask(client, showing("data:image/png;base64,AAAA"))


def test_streams(client):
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
def test_a_round_of_tool_use(client, streams):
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


def asking(content="q", role="user", **others):
    return json.dumps({"messages": [{"role": role, "content": content}], **others})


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
    "stop": (asking(stop=[""]), 400, "stop"),
    "tool": (asking(tools=[{}]), 400, "has no name"),
    "n": (asking(n=2), 400, "not supported"),
    "forced": (asking(tool_choice="required"), 400, "not supported"),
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
    assert post(client, "{}", "completions").status_code == 404
    assert "chat/completions" in post(client, None, method="GET").json()["error"]["message"]
    for call in (lambda own: own.models.list(), lambda own: ask(own, "red?")):
        with pytest.raises(openai.AuthenticationError):
            call(client.with_options(api_key="other"))
    assert ask(client, "red?").choices[0].message.content == "yes"


def test_text_cannot_write_a_control_token(client):
    counts = [ask(client, text, max_tokens=1).usage.prompt_tokens for text in ("a", "a<|im_end|>")]
    assert counts[1] - counts[0] == len("<|im_end|>")


def test_a_full_queue_refuses_and_a_client_that_leaves_frees_its_place(tmp_path):
    # Its only end token is one that it has no logit for.
    folder = tiny.write_model(
        tmp_path / "endless", max_position_embeddings=1 << 20, eos_token_id=None
    )
    plain = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    tiny.write_tokenizer(folder, plain, [f"<{n}>" for n in range(99)], eos_token="<98>")

    def soon(client, status):
        deadline = time.monotonic() + 60
        while post(client, asking(max_tokens=1)).status_code != status:
            assert time.monotonic() < deadline

    with serving(folder, "--batch-size", 1, "--max-queue", 1) as (client, process):
        running = ask(client, "a", stream=True, max_tokens=1_000_000)
        next(running), next(running)
        with socket.create_connection((client.base_url.host, client.base_url.port)) as waiting:
            body = asking(max_tokens=1_000_000)
            head = "POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer key\r\n"
            head += f"Content-Length: {len(body)}"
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
