"""The gated delta rule on the CPU, in NumPy, with a backward pass that saves only the inputs.

`ops/gated_delta.py` has the formulas. Heads do not depend on each other, so a thread takes some of
them through all chunks, one chunk at a time, whose arrays stay in the CPU cache. Nothing is padded.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor
from paddle.autograd import PyLayer

from erniekit.ops import gated_delta
from erniekit.ops.attention import ZERO_STATE, only_needed
from erniekit.ops.cpu import onednn, threads
from erniekit.ops.cpu.arrays import Array, as_array, empty_tensor
from erniekit.ops.gated_delta import (
    NORM_EPSILON,
    ApplyDelta,
    Chunk,
    DeltaInputs,
    DeltaLayout,
    DeltaShape,
    StateTables,
)
from erniekit.utils import cpu

#: Decays stop here, far below float32's precision. Smaller ones would make slow subnormal numbers.
_MIN_LOG_DECAY = -30
#: A job has at most this many channels, if it has several key heads.
_JOB_CHANNELS = 3072
#: NumPy's BLAS starts threads of its own for a matmul of more multiplications than this.
_SMALL_MATMUL = 1 << 16


class CpuGatedDelta:
    """One batch's rule. Its chunks stay on the host."""

    arrays: Mapping[str, Array] = {}

    def __init__(self, layout: DeltaLayout) -> None:
        self.reads = layout.reads
        self.chunks = gated_delta.cut_chunks(layout, gated_delta.CHUNK_TOKENS)
        #: A position -> the rows of the tables that get its state.
        self.writes: dict[int, list[int]] = defaultdict(list)
        for row, position in layout.writes.items():
            self.writes[position].append(row)
        self._is_decoding = bool((layout.parents < 0).all())

    def on_device(self, tensors: Mapping[str, Tensor]) -> ApplyDelta:
        def apply(shape: DeltaShape, inputs: DeltaInputs, tables: StateTables | None) -> Tensor:
            if paddle.is_grad_enabled():
                return _GatedDelta.apply(*inputs, self, shape)
            return self.forward(shape, inputs, tables)

        return apply

    def forward(self, shape: DeltaShape, inputs: DeltaInputs, tables: StateTables | None) -> Tensor:
        given = _as_arrays(inputs)
        states = _State(*map(as_array, tables)) if tables else None
        result, values = empty_tensor((len(given.mixed), shape.value_heads, shape.value_dim))

        def run(heads: _Heads) -> None:
            if states and self._is_decoding:
                values[:, heads.values] = self._decode(heads, states)
                return
            for chunk, done in self._run_chunks(heads, self.chunks, states):
                values[chunk.start : chunk.stop, heads.values] = done.result().swapaxes(0, 1)

        _for_all_heads(run, shape, given)
        return result

    def backward(self, shape: DeltaShape, inputs: DeltaInputs, gradient: Array) -> list[Tensor]:
        """Return the gradients of the `inputs`. Each tree's forward pass is computed again."""
        given = _as_arrays(inputs)
        results, arrays = zip(*(empty_tensor(array.shape) for array in given))
        grads = _Arrays(*arrays)

        def run(heads: _Heads) -> None:
            weight_grad = np.zeros_like(heads.weight)
            for tree in self._trees():
                passes = list(self._run_chunks(heads, tree, None))
                # A position -> the gradient of the state after it, summed over its children.
                state_grads: dict[int, _State] = {}
                while passes:
                    chunk, done = passes.pop()
                    result_grad = gradient[chunk.start : chunk.stop, heads.values].swapaxes(0, 1)
                    state_grad = state_grads.pop(chunk.stop, None) or heads.zero_state()
                    before = done.backward(result_grad, state_grad, grads, weight_grad)
                    if chunk.parent >= 0:
                        total = state_grads.setdefault(self.chunks[chunk.parent].stop, before)
                        if total is not before:
                            for array, more in zip(total, before):
                                array += more
            heads.put_channels(grads.conv_weight[:, 0].T, weight_grad)

        _for_all_heads(run, shape, given)
        return list(results)

    def _trees(self) -> list[list[Chunk]]:
        trees: list[list[Chunk]] = []
        tree_of: list[list[Chunk]] = []
        for chunk in self.chunks:
            if chunk.parent < 0:
                trees.append([])
            tree_of.append(trees[-1] if chunk.parent < 0 else tree_of[chunk.parent])
            tree_of[-1].append(chunk)
        return trees

    def _run_chunks(
        self, heads: "_Heads", chunks: Sequence[Chunk], tables: "_State | None"
    ) -> Iterator[tuple[Chunk, "_ChunkPass"]]:
        """Compute whole trees. A state is dropped when its last child has started from it."""
        children = Counter(self.chunks[chunk.parent] for chunk in chunks if chunk.parent >= 0)
        states: dict[Chunk, _State] = {}
        for chunk in chunks:
            if chunk.parent >= 0:
                parent = self.chunks[chunk.parent]
                children[parent] -= 1
                state = states[parent] if children[parent] else states.pop(parent)
            elif tables:
                row = self.reads.get(chunk.start, ZERO_STATE)
                matrix = tables.matrix[row, heads.values].copy()
                state = _State(matrix, heads.take_channels(tables.tail[row]))
            else:
                state = heads.zero_state()
            done = _ChunkPass(heads, slice(chunk.start, chunk.stop), state)
            written = self.writes.get(chunk.stop - 1, [])
            if children[chunk] or written:
                state = done.next_state()
            if children[chunk]:
                states[chunk] = state
            for row in written:
                assert tables
                tables.matrix[row, heads.values] = state.matrix
                heads.put_channels(tables.tail[row], state.tail)
            yield chunk, done

    def _decode(self, heads: "_Heads", tables: "_State") -> Array:
        """Take one token of each of many sequences. States change where they lie in the tables."""
        given = heads.given
        reads = [self.reads.get(position, ZERO_STATE) for position in range(len(given.mixed))]
        parts = np.stack([heads.take_channels(tables.tail[row]) for row in reads])
        windows = np.concatenate([parts, heads.take_channels(given.mixed)[:, None]], axis=1)
        convolved = np.einsum("tkc,kc->tc", windows, heads.weight)
        pairs, _, value = heads.split(convolved * _sigmoid(convolved))
        pairs = np.ascontiguousarray(heads.repeat(pairs).transpose(2, 0, 1, 3))
        decay = _exp(given.log_decay[:, heads.values, None])
        recalled = np.stack([p @ tables.matrix[r, heads.values] for p, r in zip(pairs, reads)])
        recalled *= decay[..., None]
        updates = given.beta[:, heads.values, None] * (value.swapaxes(0, 1) - recalled[:, :, 1])
        for position, rows in self.writes.items():
            # The row that it has read comes last, since the others need what that holds.
            for row in sorted(rows, key=reads[position].__eq__):
                matrix = tables.matrix[row, heads.values]
                before = tables.matrix[reads[position], heads.values]
                np.multiply(before, decay[position, :, None], matrix)
                update = updates[position].reshape(len(matrix), 1, -1)
                _matmul(_transposed(pairs[position, :, 1:]), update, add_to=matrix)
                heads.put_channels(tables.tail[row], windows[position, 1:])
        return recalled[:, :, 0] + _dots(pairs[:, :, 0], pairs[:, :, 1]) * updates


class _GatedDelta(PyLayer):
    """The rule in training."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        mixed, ctx.conv_weight, log_decay, beta, ctx.rule, ctx.shape = arguments
        inputs = DeltaInputs(mixed, ctx.conv_weight, log_decay, beta)
        ctx.save_for_backward(mixed.contiguous(), log_decay.contiguous(), beta.contiguous())
        ctx.needs_grad = [not tensor.stop_gradient for tensor in inputs]
        return ctx.rule.forward(ctx.shape, inputs, None)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        mixed, log_decay, beta = ctx.saved_tensor()
        inputs = DeltaInputs(mixed, ctx.conv_weight, log_decay, beta)
        return only_needed(ctx.rule.backward(ctx.shape, inputs, as_array(gradient)), ctx.needs_grad)


class _Arrays(NamedTuple):
    """`DeltaInputs`, or their gradients, as arrays."""

    mixed: Array
    conv_weight: Array
    log_decay: Array
    beta: Array


class _State(NamedTuple):
    """A state, its gradient, or `StateTables`, as arrays."""

    matrix: Array
    tail: Array


def _as_arrays(inputs: DeltaInputs) -> _Arrays:
    return _Arrays(*(as_array(tensor).astype(np.float32, copy=False) for tensor in inputs))


def _for_all_heads(run: Callable[["_Heads"], None], shape: DeltaShape, given: _Arrays) -> None:
    """Call `run` with `_Heads` that cover all, on several threads unless the model is tiny."""
    channels = sum(shape.widths)
    workers = min(threads.max_workers(), shape.key_heads, max(1, 4 * channels // _JOB_CHANNELS))
    count = min(shape.key_heads, workers * -(-channels // (workers * _JOB_CHANNELS)))

    def run_job(number: int) -> None:
        first, last = (shape.key_heads * n // count for n in (number, number + 1))
        with np.errstate(all="ignore"):  # A run that diverges says so itself.
            run(_Heads(shape, given, first, last))

    threads.run_on_threads(run_job, range(count), workers)


class _Heads:
    """The key heads from `first` up to `last`, with their value heads: one thread's job."""

    def __init__(self, shape: DeltaShape, given: _Arrays, first: int, last: int) -> None:
        self._group = group = shape.value_heads // shape.key_heads
        self.shape = shape._replace(key_heads=last - first, value_heads=(last - first) * group)
        self.given, self.values = given, slice(first * group, last * group)
        self._channels = []
        offset = 0
        for width in shape.widths:
            per_head = width // shape.key_heads
            self._channels.append(slice(offset + first * per_head, offset + last * per_head))
            offset += width
        #: [kernel size, its channels]
        self.weight = np.ascontiguousarray(self.take_channels(given.conv_weight[:, 0].T))
        #: The lengths that queries and keys get.
        self.lengths = np.array([shape.key_dim**-0.5, 1], np.float32)[:, None, None]

    def take_channels(self, rows: Array) -> Array:
        return np.concatenate([rows[:, part] for part in self._channels], axis=1)

    def put_channels(self, rows: Array, own: Array) -> None:
        start = 0
        for part, width in zip(self._channels, self.shape.widths):
            rows[:, part] = own[:, start : start + width]
            start += width

    def zero_state(self) -> _State:
        return _State(*(np.zeros(shape, np.float32) for shape in self.shape.state_shapes))

    def views(self, rows: Array) -> tuple[Array, Array]:
        """View rows as [key heads, query or key, tokens, dim] and [value heads, tokens, dim]."""
        shape, width = self.shape, 2 * self.shape.widths[0]
        pairs = rows[:, :width].reshape(len(rows), 2, shape.key_heads, shape.key_dim)
        values = rows[:, width:].reshape(len(rows), shape.value_heads, shape.value_dim)
        return pairs.transpose(2, 1, 0, 3), values.swapaxes(0, 1)

    def split(self, rows: Array) -> tuple[Array, Array, Array]:
        """Return the scaled queries and keys, the factors that scaled them, and the values."""
        pairs, values = self.views(rows)
        factors = self.lengths / np.sqrt(_dots(pairs, pairs) + np.float32(NORM_EPSILON))
        return np.multiply(pairs, factors, order="C"), factors, values

    def repeat(self, by_key_head: Array) -> Array:
        return by_key_head if self._group == 1 else by_key_head.repeat(self._group, axis=0)

    def sum_repeats(self, by_value_head: Array) -> Array:
        if self._group == 1:
            return by_value_head
        return by_value_head.reshape(-1, self._group, *by_value_head.shape[1:]).sum(1)


class _ChunkPass:
    """One chunk's forward pass, with all that its backward pass needs. Heads are the first axis.

    Queries and keys are stacked as one matrix, `pairs`, since most matmuls take both.
    """

    def __init__(self, heads: _Heads, rows: slice, state: _State) -> None:
        self._heads, self._rows, self._state = heads, rows, state.matrix
        given = heads.given
        self._size = size = rows.stop - rows.start
        self._window = np.concatenate([state.tail, heads.take_channels(given.mixed[rows])])
        self._convolved = np.einsum("ktc,kc->tc", _shifted(self._window, size), heads.weight)
        self._sigmoid = _sigmoid(self._convolved)
        self._units, self._factors, values = heads.split(self._convolved * self._sigmoid)
        units = self._units.reshape(len(self._units), 2 * size, -1)
        self._pairs = heads.repeat(units)
        self._beta = np.ascontiguousarray(given.beta[rows, heads.values].T)[:, :, None]
        # In float32, a difference of large running sums would lose the small ones.
        sums = given.log_decay[rows, heads.values].T.astype(np.float64, order="C").cumsum(1)
        self._from_start = _exp(sums)[:, :, None]
        self._decays = _exp(sums[:, :, None] - sums[:, None])
        self._decays *= _lower_triangle(size, 0)
        products = heads.repeat(_matmul(units, _transposed(units[:, size:])))
        self._scores = products[:, :size] * self._decays
        self._overlaps = products[:, size:] * _lower_triangle(size, -1)
        self._solver = self._decays * _unit_lower_inverse(self._beta * self._overlaps)
        #: What the state holds for the queries and for the keys, decayed.
        self._recalled = _matmul(self._pairs, state.matrix).reshape(len(values), 2, size, -1)
        self._recalled *= self._from_start[:, None]
        self._errors = np.subtract(values, self._recalled[:, 1], order="C")
        self._updates = _matmul(self._solver * _transposed(self._beta), self._errors)
        self._to_end = _transposed(self._decays[:, -1:])

    def result(self) -> Array:
        return _matmul(self._scores, self._updates, add_to=self._recalled[:, 0].copy())

    def next_state(self) -> _State:
        keys, matrix = self._pairs[:, self._size :], self._state * self._from_start[:, -1:]
        _matmul(_transposed(keys), self._to_end * self._updates, add_to=matrix)
        return _State(matrix, self._window[self._size :])

    def backward(
        self, result_grad: Array, state_grad: _State, grads: _Arrays, weight_grad: Array
    ) -> _State:
        """Write into `grads`, add to `weight_grad`, and return the old state's gradient."""
        heads, size = self._heads, self._size
        pairs_grad, values_grad, matrix_grad = self._rule_backward(
            result_grad, state_grad.matrix, grads
        )
        units_grad = heads.sum_repeats(pairs_grad).reshape(self._units.shape)
        units_grad -= self._units * (_dots(units_grad, self._units) / heads.lengths**2)
        # With rows of zeros around it, the convolution's backward pass is a convolution too.
        margin = heads.shape.kernel_size - 1
        padded = np.zeros((size + 2 * margin, self._window.shape[1]), np.float32)
        grad = padded[margin : margin + size]
        pairs_part, values_part = heads.views(grad)
        np.multiply(units_grad, self._factors, pairs_part)
        values_part[:] = values_grad
        silu_derivative = 1 - self._sigmoid
        silu_derivative *= self._convolved
        silu_derivative += 1
        grad *= silu_derivative
        grad *= self._sigmoid
        weight_grad += np.einsum("ktc,tc->kc", _shifted(self._window, size), grad)
        window_grad = np.einsum("ktc,kc->tc", _shifted(padded, size + margin), heads.weight[::-1])
        window_grad[size:] += state_grad.tail
        heads.put_channels(grads.mixed[self._rows], window_grad[margin:])
        return _State(matrix_grad, window_grad[:margin])

    def _rule_backward(
        self, result_grad: Array, matrix_grad: Array, grads: _Arrays
    ) -> tuple[Array, Array, Array]:
        """Write the gates' gradients, and return those of the pairs, the values and the state."""
        size, updates, beta, pairs = self._size, self._updates, self._beta, self._pairs
        keys, count = pairs[:, size:], len(pairs)
        updates_grad = _matmul(keys, matrix_grad)
        updates_grad *= self._to_end
        # From here on, `sums_grad` is the gradient of the running sums of `log_decay`.
        sums_grad = -_dots(updates_grad, updates)[:, :, 0]
        carried = self._from_start[:, -1, 0] * np.einsum("hij,hij->h", matrix_grad, self._state)
        sums_grad[:, -1] += carried - sums_grad.sum(1)
        _matmul(_transposed(self._scores), result_grad, add_to=updates_grad)
        solved = _matmul(_transposed(self._solver), updates_grad)
        values_grad = beta * solved

        both = np.empty_like(self._recalled)
        both[:, 0] = result_grad
        np.negative(solved, both[:, 1])
        products_grad = _matmul(both.reshape(count, 2 * size, -1), _transposed(updates))
        scores_grad, overlaps_grad = products_grad[:, :size], products_grad[:, size:]
        spans_grad = scores_grad * self._scores
        scores_grad *= self._decays
        overlaps_grad *= self._decays
        overlaps_grad *= _lower_triangle(size, -1)
        beta_grad = _dots(solved, self._errors) + _dots(overlaps_grad, self._overlaps)
        overlaps_grad *= beta
        spans_grad += overlaps_grad * self._overlaps
        both[:, 1] *= beta
        sums_grad += spans_grad.sum(2) - spans_grad.sum(1)
        sums_grad += np.einsum("hptd,hptd->ht", both, self._recalled)
        columns = self._rows, self._heads.values
        grads.beta[columns] = beta_grad[:, :, 0].T
        grads.log_decay[columns] = sums_grad[:, ::-1].cumsum(1)[:, ::-1].T

        both *= self._from_start[:, None]
        recalled_grad = both.reshape(count, 2 * size, -1)
        pairs_grad = _matmul(recalled_grad, _transposed(self._state))
        _matmul(products_grad, keys, add_to=pairs_grad)
        _matmul(_transposed(products_grad), pairs, add_to=pairs_grad[:, size:])
        _matmul(self._to_end * updates, _transposed(matrix_grad), add_to=pairs_grad[:, size:])
        matrix_grad *= self._from_start[:, -1:]
        _matmul(_transposed(pairs), recalled_grad, add_to=matrix_grad)
        return pairs_grad, values_grad, matrix_grad


def _matmul(left: Array, right: Array, add_to: Array | None = None) -> Array:
    """Multiply stacks of matrices on the calling thread's cores, perhaps adding in place."""
    shape = (*left.shape[:2], right.shape[2])
    is_small = shape[1] * shape[2] * max(8, left.shape[2]) <= _SMALL_MATMUL
    if is_small or not cpu.onednn():
        return left @ right if add_to is None else np.add(add_to, left @ right, add_to)
    result = np.empty(shape, np.float32) if add_to is None else add_to
    onednn.multiply_each(left, right, result, adds=add_to is not None)
    return result


def _transposed(stack: Array) -> Array:
    return stack.swapaxes(1, 2)


def _dots(first: Array, second: Array) -> Array:
    return np.einsum("...d,...d->...", first, second)[..., None]


def _shifted(rows: Array, size: int) -> Array:
    """View each run of `size` rows, as [runs, size, channels]."""
    shape = len(rows) - size + 1, size, rows.shape[1]
    return np.ndarray(shape, rows.dtype, rows, strides=(rows.strides[0], *rows.strides))


def _sigmoid(values: Array) -> Array:
    result = np.negative(values)
    np.exp(result, result)
    result += 1
    return np.divide(1, result, result)


def _exp(log_decay: Array) -> Array:
    result = log_decay.astype(np.float32)
    return np.exp(result.clip(_MIN_LOG_DECAY, 0, result), result)


@cache
def _lower_triangle(size: int, diagonal: int) -> Array:
    return np.tri(size, k=diagonal, dtype=np.float32)


def _unit_lower_inverse(below: Array) -> Array:
    """Invert the identity plus `below`, in place in blocks that double in size."""
    count, size, _ = below.shape
    width = 1 << (size - 1).bit_length()
    inverse = np.zeros((count, width, width), np.float32)
    np.negative(below, inverse[:, :size, :size])
    inverse.reshape(count, -1)[:, :: width + 1] = 1
    for level in range(1, width.bit_length() - 1):
        half = 1 << level
        grid = inverse.reshape(count, -1, 2 * half, width // (2 * half), 2 * half)
        blocks = np.einsum("hnanb->hnab", grid)
        corners = blocks[..., half:, :half]
        corners[:] = blocks[..., half:, half:] @ corners @ blocks[..., :half, :half]
    return inverse[:, :size, :size]
