"""Turning a device's running out of memory into a message with remedies."""

import contextlib
import re
from collections.abc import Callable, Iterator

from erniekit.errors import ErnieKitError

# Within a backward pass or a hook, Paddle raises its allocator's error as another class.
_SIGNS = re.compile(r"ResourceExhausted|out of memory|NO_ENOUGH_WORKSPACE|bad_alloc", re.IGNORECASE)


@contextlib.contextmanager
def explained(device: str, remedies: Callable[[], str]) -> Iterator[None]:
    try:
        yield
    except ErnieKitError:
        raise
    except Exception as error:
        if not (isinstance(error, MemoryError) or _SIGNS.search(str(error))):
            raise
        raise ErnieKitError(f"Out of memory on {device}. {remedies()}") from None


def of_a_whole_model(device: str, sizes: str = "") -> contextlib.AbstractContextManager[None]:
    """`sizes` names the settings that the rest of the memory grows with."""
    ways = [f"lower {sizes}"] * bool(sizes) + ["use compute_type=bf16, wint8 or nf4"]
    ways += ["use device=cpu"] * (device != "cpu")
    return explained(device, lambda: f"The whole model is on one device: {', or '.join(ways)}.")
