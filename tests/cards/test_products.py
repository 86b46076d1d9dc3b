"""No product on a card's path relies on a broadcast, which XPU's matmul does not do.

The plug-in device refuses one (support/sim/plain.cc), so every test on it is a guard too.
"""

import sys

import pytest
from peer.cases import with_tokenizer
from support.rows import random_pairs
from support.running import run, start

from erniekit import registry

EVERY_PATH = """
import sys
from erniekit.cli.main import main

config, pairs, *models = sys.argv[1:]
for number, model in enumerate(models):
    common = [config, "device=sim", f"model_name_or_path={model}", "max_steps=1"]
    for name, settings in {
        "full": ["batch_size=2"],
        "lora": ["fine_tuning=LoRA", "recompute=true"],
        "dpo": ["stage=DPO", f"train_dataset_path={pairs}", f"eval_dataset_path={pairs}"],
    }.items():
        out = f"output_dir=out-{number}-{name}"
        assert main(["train", *common, out, *settings]) == 0
        assert main(["chat", *common, out, "--prompt", "the cat", "--max-new-tokens", "3"]) == 0
"""
BROADCASTS = {
    "forward": "queries @ keys",
    "backward": "Layer.apply(queries).sum().backward()",
}
BROADCASTING = """
import paddle
paddle.set_device("sim")
queries, keys = paddle.ones([2, 3, 4, 4]), paddle.ones([2, 1, 4, 4])
queries.stop_gradient = False

class Layer(paddle.autograd.PyLayer):
    forward = staticmethod(lambda context, tensor: tensor * 1)
    backward = staticmethod(lambda context, gradient: paddle.matmul(gradient, keys))
"""


def test_training_and_generation_need_no_broadcast(config, data, sim, tmp_path):
    """Every registered family runs here, with grouped heads."""
    models = [with_tokenizer(name, tmp_path / name) for name in registry.FAMILIES]
    words = ["-c", EVERY_PATH, config, data(random_pairs(4)), *models]
    printed = run(*words, command=[sys.executable], cwd=tmp_path, **sim)
    assert printed.count("Sample answer after") == printed.count(", on sim:0") == 3 * len(models)


@pytest.mark.parametrize("direction", BROADCASTS)
def test_the_guard_catches_a_broadcast(sim, direction):
    process = start("-c", BROADCASTING + BROADCASTS[direction], command=[sys.executable], **sim)
    printed, _ = process.communicate()
    assert process.returncode
    assert "XPU does not broadcast the product of [[2, 3, 4, 4]] and [[2, 1, 4, 4]]" in printed
