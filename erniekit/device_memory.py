"""A device's memory: its capacity, its peak use, and the error for running out of it."""

import contextlib
import re
import resource
from collections.abc import Callable, Iterator

from erniekit.device import import_paddle
from erniekit.errors import ConfigError, ErnieKitError
from erniekit.utils.process import host_capacity

# WAS-MODULE-DOC Amounts of memory: as text, and what a device has.


_UNITS = {"K": 1 << 10, "M": 1 << 20, "G": 1 << 30, "T": 1 << 40}


def format_bytes(size: float) -> str:
    unit = next((unit for unit in "TGM" if size >= _UNITS[unit]), "M")
    return f"{size / _UNITS[unit]:,.1f} {unit}iB"


def parse_bytes(text: str) -> int:
    """A card that is sold as 80 GB has 80 GiB, so both mean the second. So does a bare 80."""
    found = re.fullmatch(r"(\d{1,12}(?:\.\d+)?) *(?:([KMGT])(?:I?B)?|(B))?", text.strip().upper())
    size = found and int(float(found[1]) * (1 if found[3] else _UNITS[found[2] or "G"]))
    if not size:
        raise ConfigError(f"{text!r} is no amount of memory. Write it as 24GB or 512MB.")
    return size


def device_capacity(device: str, local_ranks: int) -> int | None:
    """For one rank, on a device that is here. None if its plug-in does not say."""
    paddle, (kind, _, card) = import_paddle(), device.partition(":")
    if kind == "cpu":
        return host_capacity(local_ranks)
    if kind == "gpu":
        return paddle.device.cuda.get_device_properties(int(card)).total_memory
    if kind == "xpu":
        return paddle.device.xpu.memory_total(int(card))
    return paddle.base.core.get_device_properties(kind, int(card)).total_memory or None


def peak_memory(device: str) -> int:
    """The most that this process has held there, in bytes."""
    if device == "cpu":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    card = int(device.partition(":")[2] or 0)
    return import_paddle().base.core.device_memory_stat_peak_value("Allocated", card)


# WAS-MODULE-DOC Turning a device's running out of memory into a message with remedies.


# Within a backward pass or a hook, Paddle raises its allocator's error as another class.
_SIGNS = re.compile(r"ResourceExhausted|out of memory|NO_ENOUGH_WORKSPACE|bad_alloc", re.IGNORECASE)


@contextlib.contextmanager
def explain_out_of_memory(device: str, remedies: Callable[[], str]) -> Iterator[None]:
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
    return explain_out_of_memory(
        device, lambda: f"The whole model is on one device: {', or '.join(ways)}."
    )
