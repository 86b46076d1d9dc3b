"""`erniekit.Engine`. Importing it costs nothing: Paddle comes with the first one that is made."""

import contextlib
import dataclasses
import os
import threading
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from erniekit.answering.responder import BATCH_SIZE, Responder
from erniekit.data.text.replies import Reply
from erniekit.device import import_paddle
from erniekit.errors import ConfigError, DataError
from erniekit.inference.rows import Row
from erniekit.inference.sampling import Sampling
from erniekit.runs.targets import target_of
from erniekit.signals import CRASH_SIGNALS, handlers_kept


@dataclasses.dataclass(frozen=True, kw_only=True)
class Answer(Reply):
    #: `stop`, or `length` at `max_new_tokens`.
    finish_reason: str
    #: Without the token that ended it.
    token_ids: list[int]


class Engine:
    """A model that answers many prompts at once. Threads may share it, and then share its batch.

    `target` is a run's folder, a checkpoint, an adapter, a model or a YAML config. `settings` are
    YAML keys, such as `compute_type`, `system` or `chat_template`.
    """

    def __init__(
        self,
        target: str | os.PathLike[str],
        *,
        device: str | None = None,
        batch_size: int = BATCH_SIZE,
        merge_adapter: bool = True,
        **settings: Any,
    ) -> None:
        if not isinstance(batch_size, int) or batch_size < 1:
            raise ConfigError(f"batch_size: {batch_size!r} is not a whole number from 1.")
        name, overrides = (
            os.fspath(target),
            [*settings.items(), *[("device", device)] * bool(device)],
        )
        is_config = name.lower().endswith((".yaml", ".yml"))
        found = target_of(None, name, overrides) if is_config else target_of(name, None, overrides)
        with handlers_kept(CRASH_SIGNALS):
            import_paddle()
        self._responder = Responder(found, settings.get("system"))
        self._batcher = self._responder.load(batch_size, merges=merge_adapter)
        self._turn = threading.Lock()

    def generate(self, prompts: Iterable[Any], **sampling: Any) -> list[Answer]:
        """An answer for each prompt: a text, a list of messages, or a row of any known format.

        A row's pictures may also be files' bytes or Pillow images.
        `sampling` takes `max_new_tokens`, `temperature`, `top_p`, `top_k`, `seed` and `stop`.
        """
        if isinstance(prompts, str | Mapping):
            raise TypeError("generate takes a list of prompts, as in generate([prompt]).")
        rows = self._rows(prompts, Sampling(**sampling))
        with self._responder.computing(), self._in_the_batch(rows):
            for row in rows:
                while not row.finish_reason:
                    with self._turn:
                        self._batcher.step()
        return [
            Answer(
                **vars(row.reply()),
                finish_reason=str(row.finish_reason),
                token_ids=row.ids[row.prompt_length :].tolist(),
            )
            for row in rows
        ]

    def stream(self, prompt: Any, **sampling: Any) -> Iterator[str]:
        """One answer's `text`, in pieces as they come."""
        [row], shown = self._rows([prompt], Sampling(**sampling)), 0
        with self._in_the_batch([row]):
            is_last = False
            while not is_last:
                # The caller's own code runs between the pieces, so nothing is held over them.
                with self._turn, self._responder.computing():
                    self._batcher.step()
                    text, is_last = row.reply().text, bool(row.finish_reason)
                if text[shown:]:
                    yield text[shown:]
                    shown = len(text)

    def _rows(self, prompts: Iterable[Any], sampling: Sampling) -> list[Row]:
        rows = []
        for number, prompt in enumerate(prompts):
            try:
                with self._turn:
                    question = self._responder.question(prompt)
            except DataError as error:
                raise DataError(f"Prompt {number + 1}: {error}") from None
            rows.append(self._responder.row(question, sampling, number))
        return rows

    @contextlib.contextmanager
    def _in_the_batch(self, rows: list[Row]) -> Iterator[None]:
        try:
            with self._turn:
                for row in rows:
                    self._batcher.add(row)
            yield
        finally:
            with self._turn:
                for row in rows:
                    self._batcher.remove(row)
