"""`erniekit serve`: OpenAI's chat completions, for one model."""

import argparse
import ipaddress
import os
from functools import partial

from erniekit.cli import generating
from erniekit.cli import options as shared
from erniekit.cli.generating import say
from erniekit.config.loader import overridden_keys
from erniekit.errors import ConfigError
from erniekit.hub import HubName
from erniekit.inference.engine import TOKENS_A_ROW, Responder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_model(parser)
    parser.add_argument("--host", default="127.0.0.1", help="default: 127.0.0.1")
    parser.add_argument("--port", type=int, default=8188, help="default: 8188; 0 takes a free one")
    parser.add_argument("--api-key", help="what clients must send; default: $ERNIEKIT_API_KEY")
    parser.add_argument(
        "--allow-host",
        action="append",
        default=[],
        metavar="NAME",
        help="a proxy's or a page's host name, which is otherwise refused; may be repeated",
    )
    generating.add_batch_size(parser)
    parser.add_argument(
        "--max-queue",
        type=shared.count,
        default=64,
        help="requests that may wait beyond the batch, before others get 429; default: 64",
    )
    generating.add_sampling(parser, "the room that the context and the cache leave")


def run(options: argparse.Namespace) -> None:
    from erniekit.inference import server
    from erniekit.inference.openai_protocol import read_request
    from erniekit.inference.server import EngineLoop, OriginPolicy, build_app, host_and_port

    if not 0 <= options.port < 1 << 16:
        raise ConfigError(f"--port: {options.port} is not from 0 to 65535.")
    api_key = os.getenv("ERNIEKIT_API_KEY") if options.api_key is None else options.api_key
    if api_key is not None and not api_key.strip():  # Often a variable that was not set.
        raise ConfigError(
            "The API key is empty, which would let anyone in. Give one, or leave it out."
        )
    target = shared.target_of(options)
    generating.check_one_process("serve", options, target)
    sampling, responder = (
        generating.sampling_of(options, target),
        generating.responder_of(options, target),
    )
    if image_inputs := responder.preprocessor.processor.image_inputs:
        image_inputs.image_loader.reads_outside = False
    with server.bound(options.host, options.port) as listener:
        host, port, *_ = listener.getsockname()
        on_loopback = ipaddress.ip_address(host).is_loopback
        allowed = {host_and_port(name)[0] for name in (options.host, *options.allow_host)} - {""}
        if not (api_key or on_loopback):
            say(f"Warning: anyone who reaches {host} can use the model. --api-key prevents that.")
        say(f"Model: {responder.model}, on {responder.device}. Loading the weights ...")
        desk, name = (
            EngineLoop(responder, responder.load(options.batch_size, preempts=True)),
            _name(options, responder),
        )
        read = partial(
            read_request, responder=responder, defaults=sampling, longest_row=_longest_row(options)
        )
        places = options.batch_size + options.max_queue
        app = build_app(
            desk,
            read,
            name=name,
            api_key=api_key and api_key.strip(),
            origins=OriginPolicy(on_loopback, allowed),
            places=places,
            takes_images=image_inputs is not None,
        )
        listener.listen()
        address = f"[{host}]" if ":" in host else host
        say(f"Serving {name} at http://{address}:{port}/v1. Ctrl-C stops it.")
        server.serve(app, desk, listener, say)


def _name(options: argparse.Namespace, responder: Responder) -> str:
    """A hub name, or a folder's own name without the path to it."""
    _, names, _ = shared.sorted_words(options)
    name = str(names[0] if names else responder.model.adapter or responder.model.base)
    return name if HubName.parse(name) else os.path.basename(os.path.abspath(name))


def _longest_row(options: argparse.Namespace) -> int | None:
    """Half of the cache, or None where the user has limited answers."""
    _, _, overrides = shared.sorted_words(options)
    if options.max_new_tokens or "max_new_tokens" in overridden_keys(overrides):
        return None
    return max(1, options.batch_size // 2) * TOKENS_A_ROW
