"""No matmul on an accelerator's path relies on a broadcast, which XPU's matmul does not do.

The plug-in device refuses one (support/sim/plain.cc), so every test on it is a guard too.
test_kernels.py trains and generates on it with every family.
"""

import sys

import pytest
from support.running import start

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


@pytest.mark.parametrize("direction", BROADCASTS)
def test_the_guard_catches_a_broadcast(sim, direction):
    process = start("-c", BROADCASTING + BROADCASTS[direction], command=[sys.executable], **sim)
    printed, _ = process.communicate()
    assert process.returncode
    assert "XPU does not broadcast the product of [[2, 3, 4, 4]] and [[2, 1, 4, 4]]" in printed
