"""Imports point one way."""

import ast
from pathlib import Path

from support.running import ROOT

#: From the bottom up. A package may import its own modules, and those of the rows before its own.
LAYERS = [
    "errors messages registry",
    "files processes",
    "device hub",
    "distributed",
    "config",
    "data.files",
    "data.rows",
    "data.text",
    "data.samples",
    "data.index",
    "data.batches",
    "data.reports",
    "readers ops",
    "models",
    "losses inference",
    "evaluation runs",
    "training",
    "cli",
]
HEIGHTS = {layer: height for height, row in enumerate(LAYERS) for layer in row.split()}
LIBRARIES = {
    "paddle": {
        "device",
        "ops",
        "models",
        "losses",
        "inference",
        "evaluation",
        "runs.tensor_state",
        "training",
    },
    "paddlenlp": {"models", "training"},
}
#: Imports that the moves left pointing upwards.
UPWARDS = {"ops.attention": "models", "runs.resuming": "training"}
MODULES = {
    ".".join(path.relative_to(ROOT / "erniekit").with_suffix("").parts): path
    for path in ROOT.glob("erniekit/**/*.py")
    if path.parent not in (ROOT / "erniekit", ROOT / "erniekit/data") or path.name[0] != "_"
}


def layer_of(module):
    layers = [layer for layer in HEIGHTS if f"{module}.".startswith(f"{layer}.")]
    assert layers, f"{module} is in no layer."
    return max(layers, key=len)


def imported_names(path: Path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import."
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_one_way():
    for module, path in MODULES.items():
        own = layer_of(module)
        for top, _, rest in (name.partition(".") for name in imported_names(path)):
            if top == "erniekit" and rest not in ("", "__version__"):
                other = layer_of(rest)
                assert other in (own, UPWARDS.get(module)) or HEIGHTS[other] < HEIGHTS[own], (
                    f"{module} imports {rest}"
                )
            assert {own, module} & LIBRARIES.get(top, {own}), f"{module} imports {top}"
