"""The kinds of value that settings take, each as lenient about spelling as is safe."""

from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from erniekit import registry
from erniekit.device import device_name


def one_of(*choices: str, **aliases: str) -> BeforeValidator:
    """Accept a choice in any letter case, or an alias of it."""
    spellings = {choice.lower(): choice for choice in choices} | aliases

    def choose(value: object) -> str:
        spelled = str(value).strip().lower()
        if spelled not in spellings:
            raise ValueError(f"{value!r} is not one of {', '.join(choices)}.")
        return spellings[spelled]

    return BeforeValidator(choose)


def _items(value: Any) -> Any:
    """ERNIEKit writes lists as comma-separated text."""
    if isinstance(value, list | tuple):
        return value
    return [item.strip() for item in str(value).split(",") if item.strip()]


def _words(value: Any) -> Any:
    return value.replace(",", " ").split() if isinstance(value, str) else value


def _pairs(value: Any) -> Any:
    if isinstance(value, str):
        return [
            [part.strip() for part in item.replace("=", ":", 1).split(":", 1)]
            for item in _items(value)
        ]
    return list(value.items()) if isinstance(value, dict) else value


def _encoding(name: str) -> str:
    try:
        "a".encode(name)
    except LookupError:
        raise ValueError(f"{name!r} is no text encoding. Try utf-8, gb18030 or cp1252.") from None
    return name


def _processes(value: object) -> int | str:
    if str(value).lower() == "auto":
        return "auto"
    if not str(value).isdecimal() or int(str(value)) < 1:
        raise ValueError(f"{value!r} is neither auto nor a whole number from 1.")
    return int(str(value))


Count = Annotated[int, Field(ge=1)]
Whole = Annotated[int, Field(ge=0)]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Share = Annotated[float, Field(ge=0, lt=1)]
Name = Annotated[str, Field(min_length=1)]
RowFormat = Annotated[str, one_of("auto", *registry.ROW_FORMATS, chatml="messages")]
Strategy = Annotated[str, one_of("steps", "epoch", "no", false="no")]
Paths = Annotated[tuple[str, ...], BeforeValidator(_items)]
Weights = Annotated[tuple[Amount, ...], BeforeValidator(_items)]
RowFormats = Annotated[tuple[RowFormat, ...], BeforeValidator(_items)]
Words = Annotated[tuple[str, ...], BeforeValidator(_words)]
Columns = Annotated[tuple[tuple[str, str], ...], BeforeValidator(_pairs)]
Encoding = Annotated[str, AfterValidator(_encoding)]
Device = Annotated[str, BeforeValidator(device_name)]
Processes = Annotated[int | str, BeforeValidator(_processes)]
