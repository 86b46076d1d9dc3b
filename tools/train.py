#!/usr/bin/env python3
"""`erniekit train`, from a checkout: python tools/train.py -c configs/sft.yaml --device cpu"""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    from erniekit.cli.main import main
    from erniekit.utils.process import exit_process

    exit_process(main(["train", *sys.argv[1:]]))
