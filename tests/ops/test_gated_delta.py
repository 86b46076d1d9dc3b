"""The gated delta rule in chunks over a forest, against a loop over the tokens of each path."""

import numpy as np
import paddle
import pytest

from erniekit.data.batching.forest import dense_mask
from erniekit.ops import gated_delta
from erniekit.ops.attention import ZERO_STATE
from erniekit.ops.cpu import gated_delta as cpu_gated_delta
from erniekit.ops.cpu import threads
from erniekit.ops.cpu.gated_delta import CpuGatedDelta
from erniekit.ops.gated_delta import (
    DeltaInputs,
    DeltaLayout,
    DeltaShape,
    ReferenceGatedDelta,
    StateTables,
    parents_in_forest,
)

BACK_ENDS = ["reference", "cpu"]


def prepared(back_end, layout, shape):
    rule = CpuGatedDelta(layout)
    if back_end == "reference":
        rule = ReferenceGatedDelta(layout, shape.kernel_size)
    return rule.on_device({name: paddle.to_tensor(a) for name, a in rule.arrays.items()})


def random_forest(random, length, branching):
    """Return parents and `visible_until`, depth first."""
    parents, until, path = [], np.full(length, length), []
    for position in range(length):
        if random.random() < branching:
            depth = random.integers(len(path) + 1) * (random.random() < 0.7)
            until[path[depth:]], path = position, path[:depth]
        parents.append(path[-1] if path else -1)
        path.append(position)
    return np.array(parents), until


def random_case(seed, length, monkeypatch):
    random = np.random.default_rng(seed)
    monkeypatch.setattr(gated_delta, "CHUNK_TOKENS", [8, 64, 2, 16][seed % 4])
    monkeypatch.setattr(threads, "max_workers", lambda: 1 + seed % 3)
    monkeypatch.setattr(cpu_gated_delta, "_JOB_CHANNELS", 40)
    monkeypatch.setattr(cpu_gated_delta, "_SMALL_MATMUL", [0, 0, 1 << 16][seed % 3])
    shape = DeltaShape(3, 3 * (2 - seed % 2), 5, 7, 4 - seed % 3)
    channels, gates = sum(shape.widths), (length, shape.value_heads)
    values = [
        random.normal(size=(length, channels)),
        random.normal(size=(channels, 1, shape.kernel_size)),
        -np.exp(random.normal(-2, 2.5, gates)),
        random.random(gates),
    ]
    return random, shape, values


def token_by_token(shape, inputs, parents, first_states):
    """Return the results, and the state after each token. A token continues its parent's."""
    results, states = [], []
    owners = paddle.arange(shape.value_heads) // (shape.value_heads // shape.key_heads)
    for position, parent in enumerate(parents):
        matrix, tail = states[parent] if parent >= 0 else first_states(position)
        window = paddle.concat([tail, inputs.mixed[position : position + 1]])
        mixed = (window * inputs.conv_weight[:, 0].T).sum(0)
        query, key, value = (mixed / (1 + (-mixed).exp())).split(shape.widths)
        query, key = (part.reshape([shape.key_heads, -1, 1])[owners] for part in (query, key))
        query, key = (x / ((x * x).sum(1, keepdim=True) + 1e-6).sqrt() for x in (query, key))
        matrix = matrix * inputs.log_decay[position].exp()[:, None, None]
        error = value.reshape([shape.value_heads, -1]) - (key * matrix).sum(1)
        matrix = matrix + key * (inputs.beta[position][:, None] * error)[:, None]
        results.append((query * matrix).sum(1) / shape.key_dim**0.5)
        states.append((matrix, window[1:]))
    return paddle.stack(results), states


def assert_close(actual, expected):
    expected = np.asarray(expected)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-5 * max(1, abs(expected).max()))


def check_gradients(shape, values, parents, random):
    result_grad = random.normal(size=(len(parents), shape.value_heads, shape.value_dim))

    def run(compute, dtype):
        inputs = DeltaInputs(*(paddle.to_tensor(v, dtype, stop_gradient=False) for v in values))
        result = compute(inputs)
        result.backward(paddle.to_tensor(result_grad, dtype))
        return [result.numpy(), *(tensor.grad.numpy() for tensor in inputs)]

    zeros = [paddle.zeros(size, "float64") for size in shape.state_shapes]
    expected = run(lambda x: token_by_token(shape, x, parents, lambda _: zeros)[0], "float64")
    for back_end in BACK_ENDS:
        apply = prepared(back_end, DeltaLayout(parents), shape)
        actual = run(lambda inputs, apply=apply: apply(shape, inputs, None), "float32")
        for got, wanted in zip(actual, expected, strict=True):
            assert_close(got, wanted)


@pytest.mark.parametrize("seed", range(6))
def test_a_parent_is_the_last_earlier_position_that_is_seen(seed):
    parents, until = random_forest(np.random.default_rng(seed), 50, 0.3)
    seen = np.tril(dense_mask(until[None])[0, 0], -1)
    assert [max(np.flatnonzero(row), default=-1) for row in seen] == parents.tolist()
    assert parents_in_forest(until).tolist() == parents.tolist()


@pytest.mark.quick_cases(4)
@pytest.mark.parametrize("seed", range(24))
def test_results_and_gradients_equal_a_loop_over_tokens(seed, monkeypatch):
    length, branching = [(40, 0.15), (90, 0.02), (20, 0.9), (1, 0), (33, 0.3)][seed % 5]
    random, shape, values = random_case(seed, length, monkeypatch)
    check_gradients(shape, values, random_forest(random, length, branching)[0], random)


def test_a_run_of_one_token_without_decay_stays_exact(monkeypatch):
    random, shape, (mixed, weight, log_decay, beta) = random_case(1, 64, monkeypatch)
    values = [mixed[[0] * 64], weight, log_decay * 1e-9, 1 - beta * 1e-3]
    check_gradients(shape, values, np.arange(64) - 1, random)


@pytest.mark.quick_cases(6)
@pytest.mark.parametrize("seed", range(18))
def test_generation_starts_from_given_states_and_leaves_the_wanted_ones(seed, monkeypatch):
    length = 30 if seed % 2 else 6
    random, shape, values = random_case(seed // 2, length, monkeypatch)
    parents = random_forest(random, length, 0.2)[0] if seed % 2 else np.full(length, -1)
    roots = np.flatnonzero(parents < 0).tolist()
    before = [random.normal(size=(60, *size)) for size in shape.state_shapes]
    for table in before:
        table[ZERO_STATE] = 0
    # The first root starts a sequence. Others share a row, or update their own in place.
    reads = {root: 1 if number % 2 else 2 + root for number, root in enumerate(roots[1:])}
    writes = {row: root for root, row in reads.items() if row > 1}
    writes |= {row: int(random.integers(length)) for row in range(40, 46)}
    results, states = token_by_token(
        shape,
        DeltaInputs(*map(paddle.to_tensor, values)),
        parents,
        lambda root: [paddle.to_tensor(table[reads.get(root, 0)]) for table in before],
    )
    for back_end in BACK_ENDS:
        tables = StateTables(*(paddle.to_tensor(table, "float32") for table in before))
        inputs = DeltaInputs(*(paddle.to_tensor(value, "float32") for value in values))
        with paddle.no_grad():
            apply = prepared(back_end, DeltaLayout(parents, reads, writes), shape)
            assert_close(apply(shape, inputs, tables), results)
        for number, table in enumerate(tables):
            expected = before[number].copy()
            for row, position in writes.items():
                expected[row] = states[position][number]
            assert_close(table, expected)
