"""`serve`: a model behind OpenAI's HTTP API."""

import ipaddress
import math
import os
from collections.abc import Sequence
from typing import Any

from erniekit.config.loader import overridden_keys
from erniekit.data.samples.prompts import Prompt
from erniekit.errors import ConfigError
from erniekit.hub import HubName
from erniekit.inference.engine import (
    BATCH_SIZE,
    CACHE_TOKENS_PER_REQUEST,
    Engine,
    EngineConfig,
)
from erniekit.inference.targets import ModelLoader, NoteCallback, PathLike, Target, ignore_note

HOST, PORT, MAX_QUEUE = "127.0.0.1", 8188, 64
#: The server's context length for a model whose config.json names none.
_DEFAULT_CONTEXT_LENGTH = 32_768
#: For one request's images together. Decoding them takes the model's thread about a second.
_MAX_PIXELS = 50_000_000
#: The sampling options that have no default for all requests.
_PER_REQUEST = ("n", "logprobs", "top_logprobs", "confidence", "tool_choice", "parallel_tool_calls")


def serve(
    target: PathLike | Target,
    *,
    config: PathLike | None = None,
    host: str = HOST,
    port: int = PORT,
    api_key: str | None = None,
    allow_hosts: Sequence[str] = (),
    batch_size: int = BATCH_SIZE,
    max_queue: int = MAX_QUEUE,
    on_note: NoteCallback = ignore_note,
    **settings: Any,
) -> None:
    """Do what `erniekit serve` does, until Ctrl-C or SIGTERM. Call it in the main thread.

    `target` and `config` are as in `evaluate`. `settings` are YAML keys, and the sampling options
    for requests that give none. `on_note` gets the notes and warnings, and the server's address.
    """
    from erniekit.inference import server
    from erniekit.inference.openai_requests import ServerDefaults

    if not 0 <= port < 1 << 16:
        raise ConfigError(f"--port: {port} is not from 0 to 65535.")
    if api_key is None:
        api_key = os.getenv("ERNIEKIT_API_KEY")
    if api_key is not None and not api_key.strip():  # Often a variable that was not set.
        raise ConfigError(
            "The API key is empty, which would let anyone in. Give one, or leave it out."
        )
    if isinstance(allow_hosts, str):
        raise TypeError("allow_hosts takes a list of names, as in allow_hosts=[name].")
    target = Target.for_generation(target, settings, config)
    target.check_one_process("serve")
    sampling = target.sampling_params()
    sampling.check_unused("serve", *_PER_REQUEST)
    loader = ModelLoader(target, on_note)
    context = loader.context_length
    engine_config = EngineConfig(
        batch_size=batch_size,
        preempts=True,
        max_model_len=_DEFAULT_CONTEXT_LENGTH if context == math.inf else int(context),
        max_pixels=_MAX_PIXELS,
        allow_local_images=False,
    )
    engine = Engine.from_loader(loader, engine_config)
    engine.compile_constraint(Prompt(b""), sampling)  # A wrong one is refused before any client.
    # Unless the user has limited answers, a request may grow to half of the KV cache.
    total_tokens = max(1, batch_size // 2) * CACHE_TOKENS_PER_REQUEST
    if "max_new_tokens" in {*target.sampling, *overridden_keys(target.overrides)}:
        total_tokens = 0
    with server.bind_socket(host, port) as listener:
        allowed = {server.host_and_port(name)[0] for name in (host, *allow_hosts)} - {""}
        host, port, *_ = listener.getsockname()
        on_loopback = ipaddress.ip_address(host).is_loopback
        if not (api_key or on_loopback):
            on_note(
                f"Warning: anyone who reaches {host} can use the model. --api-key prevents that."
            )
        engine.load()
        engine_loop, name = server.EngineLoop(engine, on_note), _served_name(target)
        app = server.build_app(
            engine_loop,
            ServerDefaults(engine, sampling, total_tokens),
            name=name,
            api_key=api_key and api_key.strip(),
            origins=server.OriginPolicy(on_loopback, allowed),
            max_requests=batch_size + max_queue,
        )
        listener.listen()
        address = f"[{host}]" if ":" in host else host
        on_note(f"Serving {name} at http://{address}:{port}/v1. Ctrl-C stops it.")
        server.run_server(app, engine_loop, listener)


def _served_name(target: Target) -> str:
    """Return the model's hub name, or its folder's name without the path to it."""
    name = str(target.name or target.resolved.model.adapter or target.resolved.model.base)
    return name if HubName.parse(name) else os.path.basename(os.path.abspath(name))
