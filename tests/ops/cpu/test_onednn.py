"""oneDNN's kernels and the rounding of weights, against NumPy in float64."""

import ctypes
import gc
import re
import sys
import weakref

import numpy as np
import paddle
import pytest
from safetensors.numpy import load_file, save_file
from support import tiny
from support.running import run, run_all

from erniekit.diagnostics.doctor import worst_error
from erniekit.ops.attention import AttentionLayout, AttentionShape
from erniekit.ops.cpu import onednn, threads
from erniekit.ops.cpu.arrays import BFLOAT16, FLOAT32, as_array, dithered, empty_tensor
from erniekit.ops.cpu.backend import OneDnnOps
from erniekit.ops.reference import LoRAWeights, Ops
from erniekit.utils import cpu


@pytest.fixture(params=[FLOAT32, BFLOAT16], ids=str)
def dtype(request):
    if request.param == BFLOAT16:
        request.getfixturevalue("bfloat16")
    return request.param


def test_a_matmul_of_any_shape_and_strides_equals_numpy(dtype):
    random = np.random.default_rng(0)

    def draw(height, width, dtype, may_turn=True):
        is_turned = may_turn and random.random() < 0.5
        height, width = (width, height) if is_turned else (height, width)
        values = random.normal(size=(height, width + random.choice([0, 3]))).astype(dtype)[
            :, :width
        ]
        return values.T if is_turned else values

    for _ in range(300):
        height, inner, width = random.choice([1, 2, 7, 50], 3)
        left, right = draw(height, inner, dtype), draw(inner, width, dtype)
        result, adds = draw(height, width, FLOAT32, may_turn=False), bool(random.integers(2))
        expected = 0.5 * left.astype(float) @ right.astype(float) + result * adds
        onednn.multiply(left, right, result, scale=0.5, adds=adds)
        np.testing.assert_allclose(result, expected, atol=2e-5)


def random_forest(random, length):
    """Each position's end of subtree."""
    until = np.empty(length, np.int64)

    def grow(start, end):
        while start < end:
            last = min(end, start + int(random.choice([1, 9, 60, 400])))
            trunk = int(random.integers(start, last)) + 1
            until[start:trunk] = last
            grow(trunk, last)
            start = last

    grow(0, length)
    return until


@pytest.mark.parametrize("seed", range(6))
def test_two_layers_of_attention_on_any_forest_equal_the_reference(
    cpu_ops, dtype, seed, monkeypatch
):
    monkeypatch.setattr(threads, "max_workers", lambda: 1 + seed % 3)
    random = np.random.default_rng(seed)
    length, (heads, kv_heads) = (
        int(random.choice([3, 200, 500])),
        [(4, 2), (3, 1), (2, 2)][seed % 3],
    )
    shape = AttentionShape(heads, kv_heads, 8, window=[None, 20][seed // 4])
    layout = AttentionLayout(random_forest(random, length), [length], shape)
    values = [random.normal(size=(length, n, 8)) for n in (heads, kv_heads, kv_heads, heads)]

    def run(ops):
        query, key, value, result_grad = (
            paddle.to_tensor(part, "float32", stop_gradient=False) for part in values
        )
        attention = ops.attention(layout)
        attend = attention.on_device({k: paddle.to_tensor(a) for k, a in attention.arrays.items()})
        result = attend(1, attend(0, query, key, value), value, key)
        (result * result_grad).sum().backward()
        return [part.numpy() for part in (result, query.grad, key.grad, value.grad)]

    error = worst_error(run(cpu_ops(dtype.name)), run(Ops()))
    is_rounded = dtype == BFLOAT16 and cpu_ops is OneDnnOps  # Our kernel is always in float32.
    assert 1e-4 < error < 3e-2 if is_rounded else error < 1e-5


def test_a_label_far_below_the_likeliest_keeps_its_logprob(dtype):
    hidden, head = paddle.to_tensor([[1.0], [1.0]]), paddle.to_tensor([[0.0], [512.0]])
    results = OneDnnOps(dtype.name).label_results(hidden, head, paddle.to_tensor([0, 1]))
    assert results.tolist() == [[-512, 0], [0, 1]]


def test_a_gate_far_from_zero_has_a_finite_gradient(cpu_ops):
    gate = paddle.to_tensor([[-200.0, 200.0]], stop_gradient=False)
    cpu_ops("float32").swiglu(gate, paddle.ones([1, 2])).sum().backward()
    assert gate.grad.tolist() == [[0, 1]]


def test_a_tensor_and_its_array_keep_each_others_memory():
    tensor, values = empty_tensor((3, 5))
    values[:], memory = 7, weakref.ref(values.base)
    again = as_array(tensor.reshape([15]))
    del tensor, values
    gc.collect()
    assert memory() is not None and again.tolist() == [7] * 15
    del again
    assert memory() is None


def test_a_weight_that_bfloat16_holds_is_not_changed():
    bits = np.arange(1 << 16, dtype=np.uint16).repeat(3)
    assert np.array_equal(dithered(bits.view(BFLOAT16).astype(np.float32)).view(np.uint16), bits)


@pytest.mark.parametrize("weight", [0.125, -0.2001953125, 3.0])
@pytest.mark.parametrize("step", [5e-5, -5e-5])
def test_a_step_that_the_nearest_value_would_lose_shows_in_the_mean(weight, step):
    stepped = np.full((300, 576), weight + step, np.float32)
    assert (stepped.astype(BFLOAT16).astype(float) == weight).all()
    rounded = dithered(stepped).astype(float)
    assert rounded.mean() - weight == pytest.approx(step, rel=0.2)
    assert np.abs(rounded / weight - 1).max() <= 2**-7


@pytest.mark.parametrize("shape", [(0, 4), (2, 3, 4)])
def test_a_linear_layer_takes_what_paddles_does(cpu_ops, dtype, shape):
    hidden, weight, ops = paddle.ones(shape), paddle.ones([4, 5]), cpu_ops(dtype.name)
    result = ops.linear(hidden, weight)
    np.testing.assert_array_equal(result.numpy(), np.full((*shape[:-1], 5), 4))
    assert ops.swiglu(result, result).shape == result.shape


@pytest.mark.parametrize("trained", ["hidden a b", "a b", "hidden weight bias a b", "bias b"])
def test_a_linear_layer_with_lora_has_the_references_gradients(cpu_ops, dtype, trained):
    shapes = {"hidden": (70, 24), "weight": (24, 40), "bias": (40,), "a": (24, 4), "b": (4, 40)}

    def run(ops):
        paddle.seed(0)
        given = {name: paddle.randn(shape) for name, shape in shapes.items()}
        for name in trained.split():
            given[name].stop_gradient = False
        hidden, weight, bias, a, b = given.values()
        result = ops.linear_with_lora(hidden, weight, bias, LoRAWeights(a, b, 1.5))
        (result * paddle.randn(result.shape)).sum().backward()
        return [result.numpy(), *(given[name].grad.numpy() for name in trained.split())]

    assert worst_error(run(cpu_ops(dtype.name)), run(Ops())) < (1e-6 if dtype == FLOAT32 else 1e-2)


def test_an_input_that_changes_in_place_is_read_again(dtype):
    hidden, weight, ops = paddle.ones([2, 4]), paddle.ones([4, 1]), OneDnnOps(dtype.name)
    assert ops.linear(hidden, weight).tolist() == [[4], [4]]
    assert ops.linear(hidden.scale_(2), weight).tolist() == [[8], [8]]


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("is_blocked", [True, False], ids=["in an OpenMP thread", "in this one"])
def test_signals_during_a_matmul_leave_the_heap_intact(is_blocked):
    program = f"""
import os, signal, erniekit.device, numpy as np
erniekit.device.import_paddle()
signal.signal(signal.SIGABRT, signal.SIG_DFL)  # Paddle's handlers hang on a damaged heap.
signal.signal(signal.SIGSEGV, signal.SIG_DFL)
from erniekit.ops.cpu import onednn
from erniekit.utils.cpu import freed_memory_kept
left, right, result = (np.ones(s, "f") for s in [(2043, 576), (576, 192), (2043, 192)])
onednn.multiply(left, right, result)
signal.signal(signal.SIGALRM, lambda *_: None)
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM] * {is_blocked})
signal.setitimer(signal.ITIMER_REAL, 3e-4, 3e-4)
with freed_memory_kept(for_long=False):
    kept = []
    for number in range(24):  # oneDNN's buffer lies among these.
        kept.extend(np.ones(30_000 + 170 * number, np.uint8) for _ in range(20))
        onednn.multiply(left, right, result)
    assert all(block.all() for block in kept)
os._exit(0)
"""
    threads = {"OMP_NUM_THREADS": "2", "OPENBLAS_NUM_THREADS": "1"}
    run("-c", program, command=[sys.executable], **threads)


def test_kernels_of_earlier_shapes_are_freed():
    def compiled(width):
        scores = np.zeros((2, width), np.float32)
        return onednn.bind_softmax(scores, scores)._holding[0]

    first = weakref.ref(compiled(1))
    assert compiled(1) is first()
    for width in range(2, 200):
        compiled(width)
    cpu.onednn().dnnl_get_primitive_cache_capacity(ctypes.byref(kept := ctypes.c_int(1)))
    assert first() is None and kept.value == 0


@pytest.mark.slow
def test_with_avx2_no_kernel_is_one_of_the_slow_fallbacks(config, tmp_path):
    """The frozen layers are held in bfloat16, and even tiny arrays go to oneDNN."""
    before = """
import erniekit.device
erniekit.device.import_paddle()
from erniekit.checkpoint import loading
from erniekit.ops.cpu import compiled, onednn
compiled.library = lambda: None
loading.MIN_BF16_WEIGHTS = onednn._MIN_CAST_VALUES = 0
"""
    folder = tiny.write_model(tmp_path / "narrow")
    file = folder / "model.safetensors"
    save_file({name: part.astype(BFLOAT16) for name, part in load_file(file).items()}, file)
    words = [f"model_name_or_path={folder}", "fine_tuning=LoRA", "max_steps=1"]
    words += ["eval_metrics=exact_match", "max_new_tokens=3"]
    verbose = {"ONEDNN_VERBOSE": "1", "ONEDNN_MAX_CPU_ISA": "AVX2"}
    printed = run_all([["train", config, *words]], cwd=tmp_path, before=before, **verbose)
    used = set(re.findall(r"exec,cpu,(\w+),([^,]+),", printed))
    assert len(used) > 4 and not [
        kernel for kernel in used if re.match("ref|simple:any", kernel[1])
    ], used
