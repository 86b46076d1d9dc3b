"""`erniekit serve`: OpenAI's chat completions, for one model."""

import argparse

from erniekit.cli import generating
from erniekit.cli import options as shared
from erniekit.commands.serve_model import HOST, MAX_QUEUE, PORT, serve


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_model(parser)
    parser.add_argument("--host", default=HOST, help=f"default: {HOST}")
    parser.add_argument(
        "--port", type=int, default=PORT, help=f"default: {PORT}; 0 takes a free one"
    )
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
        default=MAX_QUEUE,
        help=f"requests that may wait beyond the batch; others get 429; default: {MAX_QUEUE}",
    )
    generating.add_sampling(parser, "the room that the context and the KV cache leave")


def run(options: argparse.Namespace) -> None:
    serve(
        generating.get_target(options),
        host=options.host,
        port=options.port,
        api_key=options.api_key,
        allow_hosts=options.allow_host,
        batch_size=options.batch_size,
        max_queue=options.max_queue,
        on_note=generating.print_note,
    )
