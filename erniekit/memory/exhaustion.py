"""Turning a device's running out of memory into a message with remedies."""

import contextlib
import re
from collections.abc import Callable, Iterator

from erniekit.errors import ErnieKitError

# Within a backward pass or a hook, Paddle raises its allocator's error as another class.
_SIGNS = re.compile(r"ResourceExhausted|out of memory|NO_ENOUGH_WORKSPACE|bad_alloc", re.IGNORECASE)


def for_a_whole_model() -> str:
    return (
        "The whole model is loaded on one device. Use compute_type=bf16, a lower max_seq_len or "
        "batch_size, or device=cpu."
    )


@contextlib.contextmanager
def explained(device: str, remedies: Callable[[], str] = for_a_whole_model) -> Iterator[None]:
    try:
        yield
    except ErnieKitError:
        raise
    except Exception as error:
        if not (isinstance(error, MemoryError) or _SIGNS.search(str(error))):
            raise
        raise ErnieKitError(f"Out of memory on {device}. {remedies()}") from None
