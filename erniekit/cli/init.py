"""`erniekit init`: a starter config and its example data, for use without a checkout."""

import argparse
import shlex
import shutil
from pathlib import Path

from erniekit.errors import ConfigError
from erniekit.messages import some_of

# In the repository these are links to configs/ and examples/data/, so each file exists once.
_STARTER = Path(__file__).parents[1] / "starter"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="where to write; made if missing")


def run(options: argparse.Namespace) -> None:
    targets = {
        options.folder
        / ("configs" if file.suffix == ".yaml" else "examples/data")
        / file.name: file
        for file in sorted(_STARTER.iterdir())
    }
    if existing := [str(target) for target in targets if target.exists()]:
        raise ConfigError(f"{some_of(existing, 3)} would be overwritten. Choose another folder.")
    for target, file in targets.items():
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, target)
        print(f"Wrote {target}")
    print(f"Next: cd {shlex.quote(str(options.folder))} && erniekit train configs/sft.yaml")
