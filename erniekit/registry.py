"""What plugs into erniekit: one line for each row format.

A line names its class as text. So the settings can check a name without importing what it means,
which may need Paddle.
"""

import pkgutil
from typing import Any, NamedTuple


class Stage(NamedTuple):
    reader: str


STAGES = {
    "SFT": Stage("readers.sft:SFTReader"),
    "DPO": Stage("readers.dpo:DPOReader"),
    "PT": Stage("readers.text:TextReader"),
}

#: A row has the first format whose markers it has.
ROW_FORMATS = {
    "messages": "data.rows.formats.messages:Messages",
    "sharegpt": "data.rows.formats.sharegpt:ShareGPT",
    "erniekit": "data.rows.formats.erniekit:ErnieKit",
    "alpaca": "data.rows.formats.alpaca:Alpaca",
    "pairs": "data.rows.formats.pairs:Pairs",
    "text": "data.rows.formats.text:Text",
}


def load(line: str) -> Any:
    return pkgutil.resolve_name(f"erniekit.{line}")
