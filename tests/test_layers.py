"""Imports point one way."""

import ast

from support.running import ROOT

BASE = {"errors", "messages", "files", "hub", "processes", "device", "distributed"}
MAY_IMPORT = {
    "config": BASE,
    "data": BASE | {"config"},
    "readers": BASE | {"config", "data"},
    "models": BASE | {"config", "data"},
    "training": BASE | {"config", "data", "readers", "models"},
    "cli": BASE | {"config", "data", "readers", "models", "training", "__version__"},
    **dict.fromkeys(BASE, BASE),
}
LIBRARIES = {"paddle": {"device", "models", "training"}, "paddlenlp": {"models", "training"}}


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import."
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def test_imports_point_one_way():
    for path in ROOT.glob("erniekit/**/*.py"):
        layer = path.relative_to(ROOT).parts[1].removesuffix(".py")
        for top, *rest in imported_names(path) if not layer.startswith("__") else ():
            if top == "erniekit" and rest:
                assert rest[0] in {layer, *MAY_IMPORT[layer]}, f"{path} imports {rest[0]}"
            assert layer in LIBRARIES.get(top, {layer}), f"{path} imports {top}"
