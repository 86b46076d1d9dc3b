"""A device's memory: its capacity, its peak use, and the error for running out of it."""

import contextlib
import re
import resource
from collections.abc import Callable, Iterator
from typing import NamedTuple

from erniekit.device import import_paddle
from erniekit.errors import ConfigError, ErnieKitError
from erniekit.utils.process import host_memory_limit

_UNITS = {"K": 1 << 10, "M": 1 << 20, "G": 1 << 30, "T": 1 << 40}
# Within a backward pass or a hook, Paddle raises its allocator's error as another class.
_OUT_OF_MEMORY = re.compile(r"ResourceExhausted|out of memory|NO_ENOUGH_WORKSPACE|bad_alloc", re.I)


def format_bytes(size: float) -> str:
    unit = next((unit for unit in "TGM" if size >= _UNITS[unit]), "M")
    return f"{size / _UNITS[unit]:,.1f} {unit}iB"


def parse_bytes(text: str) -> int:
    """Parse a size. A GPU that is sold as 80 GB has 80 GiB, so 80GB, 80GiB and 80 all mean that."""
    found = re.fullmatch(r"(\d{1,12}(?:\.\d+)?) *(?:([KMGT])(?:I?B)?|(B))?", text.strip().upper())
    size = found and int(float(found[1]) * (1 if found[3] else _UNITS[found[2] or "G"]))
    if not size:
        raise ConfigError(f"{text!r} is no amount of memory. Write it as 24GB or 512MB.")
    return size


def device_capacity(device: str, local_ranks: int) -> int | None:
    """Return the bytes that one rank has on a local device. None if its plug-in does not say."""
    paddle = import_paddle()
    kind, _, number = device.partition(":")
    if kind == "cpu":
        return host_memory_limit(local_ranks)
    if kind == "gpu":
        return paddle.device.cuda.get_device_properties(int(number)).total_memory
    if kind == "xpu":
        return paddle.device.xpu.memory_total(int(number))
    return paddle.base.core.get_device_properties(kind, int(number)).total_memory or None


def peak_memory(device: str) -> int:
    """Return the most bytes that this process has held on the device."""
    if device == "cpu":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    number = int(device.partition(":")[2] or 0)
    return import_paddle().base.core.device_memory_stat_peak_value("Allocated", number)


class Suggestion(NamedTuple):
    """Changes of settings, as `key=value`, that bring a run's peak memory under a limit."""

    settings: list[str]
    peak_bytes: int


def describe_suggestions(suggestions: list[Suggestion], limit: int) -> str:
    size = format_bytes(limit)
    if not suggestions:
        return f"No settings bring it under {size}. Use a smaller model, or more memory."
    lines = [f"{format_bytes(peak):>10}  {' '.join(settings)}" for settings, peak in suggestions]
    return "\n".join([f"Each of these needs less than {size}:", *lines])


@contextlib.contextmanager
def explain_out_of_memory(device: str, remedies: Callable[[], str]) -> Iterator[None]:
    """Turn an allocator's error into an ErnieKitError that ends with the text of `remedies()`."""
    try:
        yield
    except ErnieKitError:
        raise
    except Exception as error:
        if not (isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error))):
            raise
        raise ErnieKitError(f"Out of memory on {device}. {remedies()}") from None


def explain_whole_model_oom(
    device: str, sizes: str = ""
) -> contextlib.AbstractContextManager[None]:
    """Explain running out of memory where one device holds the whole model, as in inference.

    `sizes` names the settings that the rest of the memory grows with.
    """
    hints = [f"lower {sizes}"] if sizes else []
    hints.append("use compute_type=bf16, wint8 or nf4")
    if device != "cpu":
        hints.append("use device=cpu")
    advice = f"The whole model is on one device: {', or '.join(hints)}."
    return explain_out_of_memory(device, lambda: advice)
