"""The compiled kernels against NumPy in float64, and the package without them."""

import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import paddle
import pytest
from peer import cases
from support.models import load, logits, rows_for, spy_on_logits

from erniekit.checkpoint.loading import choose_ops
from erniekit.checkpoint.model_files import ModelFiles
from erniekit.checkpoint.tuned_model import load_for_generation
from erniekit.config.runtime import Runtime
from erniekit.inference.scheduler import Scheduler
from erniekit.ops.attention import AttentionShape, SequenceSlice
from erniekit.ops.cpu import compiled
from erniekit.ops.cpu.arrays import BFLOAT16, FLOAT32, dithered
from erniekit.ops.cpu.backend import CompiledOps, OneDnnOps
from erniekit.ops.cpu.decode_graph import DecodeGraph
from erniekit.ops.cpu.kernels import Kernels
from erniekit.ops.kv_attention import KVTables
from erniekit.ops.reference import Ops
from erniekit.utils.cpu import AVX512_VNNI, has_instructions, openmp

#: On both sides of each of the kernels' tiles and blocks.
HEIGHTS = [*range(1, 18), 25, 64, 65, 300]
SIDES = [1, 7, 8, 16, 17, 32, 48, 100, 592, 800]


@pytest.fixture(params=["AVX2", "AVX-512"], autouse=True)
def build(request, compiled_kernels, monkeypatch):
    is_wide = request.param == "AVX-512"
    if is_wide and not has_instructions(AVX512_VNNI):
        pytest.skip("This processor cannot run it.")
    monkeypatch.setattr(compiled, "_has_wide_vectors", lambda: is_wide)
    monkeypatch.setattr(compiled, "library", cache(compiled.library.__wrapped__))


@pytest.fixture(params=[1, 3], ids="{} threads".format)
def kernels(request):
    before = compiled.max_threads()
    openmp().omp_set_num_threads(request.param)
    yield compiled.CompiledKernels("float32")
    openmp().omp_set_num_threads(before)


def within_nans(values):
    """Copy a matrix into a larger one, so that a read or a write beyond it shows."""
    larger = np.full((len(values) + 2, values.shape[1] + 20), np.nan, values.dtype)
    larger[1:-1, 3:-17] = values
    return larger[1:-1, 3:-17]


def test_a_matmul_of_any_shape_strides_and_dtype_equals_numpy(kernels, monkeypatch):
    monkeypatch.setattr(kernels, "_is_faster", lambda *_: True)
    random = np.random.default_rng(0)

    def draw(shape, dtype, may_turn=True):
        values = random.standard_normal(shape, np.float32).astype(dtype)
        return (
            within_nans(values.T).T if may_turn and random.random() < 0.5 else within_nans(values)
        )

    for _ in range(150):
        height, (depth, width) = random.choice(HEIGHTS), random.choice(SIDES, 2)
        left = draw((height, depth), FLOAT32)
        right = draw((depth, width), [FLOAT32, BFLOAT16][random.integers(2)])
        result, adds = draw((height, width), FLOAT32, may_turn=False), bool(random.integers(2))
        expected = 0.5 * left.astype(float) @ right.astype(float) + result * adds
        kernels.multiply(left, right, result, scale=0.5, adds=adds)
        np.testing.assert_allclose(result, expected, atol=1e-4)
        assert np.isfinite(result.base).sum() == result.size


@pytest.mark.parametrize("dtype", [FLOAT32, BFLOAT16], ids=str)
def test_a_prepacked_weight_gives_the_product_of_the_plain_one(kernels, dtype):
    random = np.random.default_rng(1)
    for height in [0, *HEIGHTS] * 2:
        depth, width = random.choice(SIDES, 2)
        rows = random.standard_normal((height, depth), np.float32)
        weight = random.standard_normal((depth, width), np.float32).astype(dtype)
        memory = np.full((height + 1, width), np.nan, np.float32)
        kernels.bind_prepacked_matmul(rows, compiled.prepack(weight), memory[:-1])()
        np.testing.assert_allclose(memory[:-1], rows @ weight.astype(float), atol=2e-4)
        assert np.isnan(memory[-1]).all()


@pytest.mark.parametrize("size", [0, 5, 300_001])
def test_rounding_gives_the_bits_that_numpy_does(kernels, size):
    bits = np.random.default_rng(size).integers(1 << 32, size=size, dtype=np.uint32)
    bits[::3] = bits[::3] & 0xFFFF0000 | 0x8000  # Ties.
    bits[:4] = [0x7F800001, 0xFFFFFFFF, 0x7F800000, 0x7F7FFFFF][:size]  # NaNs, and infinities.
    values, in_bf16 = bits.view(np.float32), compiled.CompiledKernels("bfloat16")
    with np.errstate(invalid="ignore"):
        expected = values.astype(BFLOAT16).astype(np.float32)
    np.testing.assert_array_equal(in_bf16.rounded(values).astype(np.float32), expected)
    assert in_bf16.dithered(values).tobytes() == dithered(values).tobytes()


def int8_product(kernels, rows, codes, scales):
    result = np.empty((len(rows), len(codes)), np.float32)
    kernels.bind_int8_matmul(rows, codes, scales, result)()
    return result


@pytest.mark.parametrize("height", [1, 2, 7, 70])
def test_int8_rounds_its_input_far_less_than_its_weights_were(kernels, height):
    random = np.random.default_rng(height)
    rows = random.standard_normal((height, 224), np.float32)
    rows[0, 5] = 3000  # Real models have such outliers.
    weight = random.standard_normal((108, 224))
    scales = (np.abs(weight).max(1) / 127).astype(np.float32)
    codes = np.rint(weight / scales[:, None]).astype(np.int8)
    expected = rows @ (codes * scales[:, None].astype(float)).T
    error = np.linalg.norm(int8_product(kernels, rows, codes, scales) - expected, axis=1)
    assert (error < np.linalg.norm(rows @ weight.T - expected, axis=1) / 20).all()


def test_int8_neither_overflows_nor_hides_what_is_not_finite(kernels):
    rows = np.ones((4, 20_000), np.float32)
    rows[1], rows[2, 9], rows[3, 9] = 0, np.nan, np.inf
    result = int8_product(kernels, rows, np.full((32, 20_000), 127, np.int8), np.ones(32, "f"))
    np.testing.assert_allclose(result[:, 0], [127 * 20_000, 0, np.nan, np.nan], rtol=1e-6)


def test_activations_are_right_for_all_inputs(kernels):
    x = np.append(np.linspace(-120, 120, 20_001), [1e30, -1e30, np.nan]).astype(np.float32)
    exact, ones, (result, gate_grad, up_grad) = (
        x.astype(float),
        np.ones_like(x),
        np.empty((3, len(x)), "f"),
    )
    with np.errstate(over="ignore"):
        sigmoid = 1 / (1 + np.exp(-exact))
    kernels.bind_swiglu(x, ones, result)()
    kernels.swiglu_backward(x, ones, ones, gate_grad, up_grad)
    for silu in (result, up_grad):
        np.testing.assert_allclose(silu, exact * sigmoid, rtol=5e-7, atol=1e-32)
    np.testing.assert_allclose(gate_grad, sigmoid * (1 + exact * (1 - sigmoid)), atol=3e-6)
    kernels.gelu(x, result)
    inner = np.sqrt(2 / np.pi) * (exact + 0.044715 * exact**3)
    np.testing.assert_allclose(result, exact * (1 + np.tanh(inner)) / 2, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("shape", [(1, 1, 2), (37, 3, 10), (300, 2, 64)])
def test_norms_and_rope_equal_those_of_onednn(kernels, shape):
    random = np.random.default_rng(2)
    heads, grad = random.standard_normal((2, *shape), np.float32)
    angles = random.standard_normal((2, shape[0], shape[2]), np.float32)
    rows, weight = heads.reshape(-1, shape[2]), angles[0, 0]

    def results(used):
        made = [np.empty_like(like) for like in (rows, rows, weight, heads, heads)]
        used.bind_rms_norm(rows, weight, 1e-5, made[0])()
        used.rms_norm_backward(rows, weight, 1e-5, grad.reshape(rows.shape), *made[1:3])
        used.bind_rope(heads, angles, made[3], interleaved=False)()
        used.bind_rope(heads, angles, made[4], interleaved=True, direction=-1)()
        return made

    for actual, expected in zip(results(kernels), results(Kernels("float32"))):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("seed", range(6))
def test_attention_over_scattered_slots_equals_the_reference(kernels, seed):
    random = np.random.default_rng(seed)
    heads, kv_heads, dim = [(6, 2, 16), (2, 2, 6), (8, 1, 32)][seed % 3]
    shape = AttentionShape(heads, kv_heads, dim, window=[None, 40][seed // 3])
    free = random.permutation(4000)
    prefix, sequences = free[:70], []
    for number, new in enumerate([1] * 20 + [5, 150]):  # Most decode, behind a shared prefix.
        own = free[100 + 170 * number :][: new + random.integers(20)]
        sequences.append(SequenceSlice(np.append(prefix if number % 7 else own[:0], own), new))
    cached = random.standard_normal((2, kv_heads * 4000, dim), np.float32)
    new = [random.standard_normal((175, n, dim), np.float32) for n in (heads, kv_heads, kv_heads)]

    def run(ops):
        cache = KVTables(shape)
        cache.grow(4000)
        for table, values in zip(cache.tables(0, "float32"), cached):
            table.set_value(values)
        attention = cache.prepare(ops, sequences)
        attend = attention.on_device({k: paddle.to_tensor(a) for k, a in attention.arrays.items()})
        return attend(0, *map(paddle.to_tensor, new)), *cache.tables(0, "float32")

    for actual, expected in zip(run(CompiledOps("float32")), run(Ops())):
        np.testing.assert_allclose(actual.numpy(), expected.numpy(), atol=1e-5)


@pytest.mark.parametrize(
    ("name", "quantisation"), [("qwen2", None), ("mistral", None), (None, "wint8")]
)
def test_weights_that_are_laid_out_for_generation_give_the_logits_of_a_plain_pass(
    model, name, quantisation, monkeypatch
):
    # The families' sizes are too odd for the int8 kernel.
    files = ModelFiles(str(cases.family_folder(name) if name else model))
    runtime = Runtime(device="cpu", quantisation=quantisation)
    fast = load_for_generation(files, None, runtime, 0, merges=True)
    assert not any(weight._is_initialized() for weight in fast.projections())
    replays, replay = [], DecodeGraph.replay
    monkeypatch.setattr(DecodeGraph, "replay", lambda *given: replays.append(1) or replay(*given))
    drawn = spy_on_logits(monkeypatch, lambda: 1)
    [request] = Scheduler(fast, 1, 99).answer(rows_for(model, [cases.IDS[:9]], max_new_tokens=3))
    assert len(replays) == 2
    plain = fast if quantisation else load(cases.family_folder(name))
    np.testing.assert_allclose(
        drawn, logits(plain, request.ids[:11])[8:], atol=2e-3 if quantisation else 1e-4
    )


def test_a_build_of_other_sources_is_not_loaded(monkeypatch):
    assert type(choose_ops(Runtime(device="cpu"))) is CompiledOps
    monkeypatch.setattr(compiled.zlib, "crc32", lambda _: 0)
    monkeypatch.setattr(compiled, "library", compiled.library.__wrapped__)
    assert type(choose_ops(Runtime(device="cpu"))) is OneDnnOps


def test_the_package_builds_without_a_compiler(tmp_path, monkeypatch):
    checkout = Path(compiled.__file__).parents[3]
    if not (checkout / "setup.py").exists():
        pytest.skip("It is installed from a wheel.")
    shutil.copytree(checkout / "erniekit/ops/cpu/csrc", tmp_path / "erniekit/ops/cpu/csrc")
    monkeypatch.setenv("CC", "no-such-compiler")
    command = [sys.executable, checkout / "setup.py", "build_ext", "--inplace"]
    built = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert built.returncode == 0 and "no-such-compiler" in built.stderr
    assert not list(tmp_path.rglob("*.so"))
