"""The limit on how far a compressed file may expand."""

from erniekit.errors import DataError

MAX_EXPANSION = 300
ALWAYS_ALLOWED_BYTES = 64 << 20


def check_expansion(name: str, stored: int, expanded: int) -> None:
    if expanded > max(ALWAYS_ALLOWED_BYTES, MAX_EXPANSION * stored):
        raise DataError(
            f"{name} expands to more than {MAX_EXPANSION} times its size, which is over the limit. "
            "If it is really data, save it without compression."
        )
