"""`hf:NAME`, `hf:NAME:CONFIG` and `hf:NAME#SPLIT`: a data set that `datasets` loads."""

import re
from typing import Any

from erniekit.errors import ConfigError

PREFIX = "hf:"
_USUAL_SPLITS = {"train": ("train",), "eval": ("validation", "valid", "dev", "eval", "test")}


def load_rows(name: str, wanted: str) -> tuple[str, Any]:
    """The name with its split, and the rows. `wanted` is `train` or `eval`."""
    import datasets  # From version 4 on, it never runs a data set's own script.

    path, _, split = name.removeprefix(PREFIX).partition("#")
    repository, _, configuration = re.sub("^//(datasets/)?", "", path).partition(":")
    try:
        loaded = datasets.load_dataset(repository, configuration or None, split=split or None)
    except Exception as error:  # Its own errors, the hub's, the network's and Arrow's.
        cause = " ".join(str(error.__cause__ or error).split())[:400]
        raise ConfigError(
            f"{name} cannot be loaded: {cause} Write hf:NAME, hf:NAME:CONFIG or hf:NAME#SPLIT. "
            "Check the network, and for a private set HF_TOKEN; or download it, and name its files."
        ) from None
    if not split:
        # A lone training split is never taken for evaluation data unasked.
        lone = (
            list(loaded)
            if len(loaded) == 1 and (wanted == "train" or "train" not in loaded)
            else []
        )
        split = next((one for one in (*_USUAL_SPLITS[wanted], *lone) if one in loaded), "")
        if not split:
            raise ConfigError(
                f"{name} has the splits {', '.join(loaded)}. Name one, as in {name}#{[*loaded][-1]}"
                + (", or use eval_split." if wanted == "eval" else ".")
            )
        loaded = loaded[split]
    return f"{PREFIX}{path}#{split}", loaded
