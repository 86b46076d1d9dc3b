"""The gated delta rule behind its short convolution, over a forest: the interface and reference.

Each token's queries, keys and values are a causal convolution of its own inputs and those of its
nearest ancestors, under SiLU. Queries and keys get length 1. Each value head then has a state S,
[key dim, value dim], which is zero at a root, and which a token takes over from its parent:

    S = exp(log_decay) S
    S = S + key (beta (value - key S))      an outer product
    result = query S / sqrt(key dim)

In the chunked form, a run of tokens does that with a few matmuls. With G the running sum of
`log_decay`, D[i, j] = exp(G[i] - G[j]) for j <= i, and S the state before the chunk:

    U = (D * inverse(I + beta * below_diagonal(K K'))) (beta * (V - exp(G) * K S))
    result = exp(G) * Q S + (D * Q K') U
    next S = exp(G[-1]) S + K' (D[-1] * U)
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple, Protocol

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor
from paddle.autograd import PyLayer
from paddle.nn import functional

from erniekit.ops.attention import ZERO_STATE, only_needed

#: The most tokens of a chunk. It is a power of two.
CHUNK_TOKENS = 64
#: Added to the squared length of a query or a key.
NORM_EPSILON = 1e-6


class DeltaShape(NamedTuple):
    """The sizes of the rule. Neighbouring value heads share a key head."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    #: How many tokens the convolution reads, with the token itself.
    kernel_size: int

    @property
    def widths(self) -> list[int]:
        """The channels of all queries, of all keys and of all values, which lie in that order."""
        return [self.key_heads * self.key_dim] * 2 + [self.value_heads * self.value_dim]

    @property
    def state_shapes(self) -> tuple[list[int], list[int]]:
        """The shapes of one row of each of the `StateTables`."""
        matrices = [self.value_heads, self.key_dim, self.value_dim]
        return matrices, [self.kernel_size - 1, sum(self.widths)]


class StateTables(NamedTuple):
    """One layer's states in generation, in float32. A row is all that the next token needs."""

    matrices: Tensor
    #: The convolution's last inputs, oldest first.
    tails: Tensor


class DeltaLayout(NamedTuple):
    """The trees of one batch, and in generation the states that it starts from and leaves."""

    #: For each position, its parent's, which is an earlier one, or -1 for a root.
    parents: NDArray[np.int64]
    #: A root -> the row of the tables that it starts from, if that is not `ZERO_STATE`.
    reads: Mapping[int, int] = {}
    #: A row of the tables -> the position whose state it gets. No other tree may read that row.
    writes: Mapping[int, int] = {}


class DeltaInputs(NamedTuple):
    """What one layer gives the rule."""

    #: [positions, channels]: queries, keys and values before the convolution.
    mixed: Tensor
    #: [channels, 1, kernel size]. The last tap is for the token itself.
    conv_weight: Tensor
    #: [positions, value heads], like `beta`.
    log_decay: Tensor
    beta: Tensor


#: Returns [positions, value heads, value dim] in float32. In generation it updates the tables.
ApplyDelta = Callable[[DeltaShape, DeltaInputs, StateTables | None], Tensor]


class GatedDelta(Protocol):
    """One batch's rule for all layers, prepared on the host, in the thread that makes batches."""

    @property
    def arrays(self) -> Mapping[str, NDArray[Any]]:
        """Vectors of integers, which go to the device with the batch."""

    def on_device(self, tensors: Mapping[str, Tensor]) -> ApplyDelta: ...


class Chunk(NamedTuple):
    """Positions of which each is the only child of the one before."""

    start: int
    stop: int
    #: The number of the chunk that ends with its first position's parent, or -1 at a root.
    parent: int


def parents_in_forest(visible_until: NDArray[Any]) -> NDArray[np.int64]:
    """Return each position's parent, the last one before it that it sees, or -1 for a root."""
    parents = np.arange(len(visible_until)) - 1
    for position in np.flatnonzero(visible_until[:-1] <= parents[1:] + 1) + 1:
        parent = position - 1
        while parent >= 0 and visible_until[parent] <= position:
            parent = parents[parent]
        parents[position] = parent
    return parents


def cut_chunks(layout: DeltaLayout, most_tokens: int) -> list[Chunk]:
    """Cut a forest into chunks, which end at branch points and where a state is to be written."""
    parents = layout.parents
    branches = np.flatnonzero(parents != np.arange(len(parents)) - 1)
    written = np.array(list(layout.writes.values()), np.int64)
    bounds = np.unique([0, len(parents), *branches, *(parents[branches] + 1), *(written + 1)])
    chunks: list[Chunk] = []
    ending_at = {-1: -1}
    for first, last in zip(bounds[:-1].tolist(), bounds[1:].tolist()):
        for start in range(first, last, most_tokens):
            stop = min(start + most_tokens, last)
            ending_at[stop - 1] = len(chunks)
            chunks.append(Chunk(start, stop, ending_at[parents[start]]))
    return chunks


class ReferenceGatedDelta:
    """The rule in plain Paddle, on chunks that are padded to one width.

    What needs no state is computed for all chunks at once. The states then advance a wave at a
    time: first the chunks at roots, then their children, and so on.
    """

    def __init__(self, layout: DeltaLayout, kernel_size: int) -> None:
        length = len(layout.parents)
        self._width, chunks = _cut_for_padding(layout)
        waves = _waves(chunks)
        self._wave_sizes = list(map(len, waves))
        ordered = [chunks[number] for wave in waves for number in wave]
        # Padding reads a row of zeros, with which the rule leaves a state as it is.
        padded = np.array([chunk.start for chunk in ordered])[:, None] + np.arange(self._width)
        padded[padded >= np.array([chunk.stop for chunk in ordered])[:, None]] = length
        roots = [chunks[number].start for number in waves[0]]
        taps = _taps(layout.parents, roots, kernel_size)
        self.arrays = {
            "padded": padded.ravel(),
            "original": np.argsort(padded.ravel(), kind="stable")[:length],
            "reads": np.array([layout.reads.get(root, ZERO_STATE) for root in roots]),
            **{f"tap {number}": rows for number, rows in enumerate(taps[:-1])},
        }
        for depth in range(1, len(waves)):
            places = {number: place for place, number in enumerate(waves[depth - 1])}
            parents = [places[chunks[number].parent] for number in waves[depth]]
            if parents != list(range(len(places))):
                self.arrays[f"parents {depth}"] = np.array(parents)
        if layout.writes:
            self.arrays["writes"] = np.array(list(layout.writes))
            self.arrays["written tails"] = taps[1:, list(layout.writes.values())].T.ravel()
        for depth, wave in enumerate(waves):
            places = {chunks[number].stop - 1: place for place, number in enumerate(wave)}
            writes = {row: places[last] for row, last in layout.writes.items() if last in places}
            if writes:
                self.arrays[f"writes {depth}"] = np.array(list(writes))
                self.arrays[f"written {depth}"] = np.array(list(writes.values()))

    def on_device(self, tensors: Mapping[str, Tensor]) -> ApplyDelta:
        def apply(shape: DeltaShape, inputs: DeltaInputs, tables: StateTables | None) -> Tensor:
            def compute(*given: Tensor) -> Tensor:
                with paddle.amp.auto_cast(False):
                    upcast = DeltaInputs(*(tensor.astype("float32") for tensor in given))
                    return self._compute(shape, upcast, tables, tensors)

            if not paddle.is_grad_enabled():
                return compute(*inputs)
            return _Recomputed.apply(*inputs, compute)

        return apply

    def _compute(
        self,
        shape: DeltaShape,
        inputs: DeltaInputs,
        tables: StateTables | None,
        tensors: Mapping[str, Tensor],
    ) -> Tensor:
        def by_chunk(rows: Tensor) -> Tensor:
            """From [positions, value heads, dim] to [chunks, value heads, width, dim]."""
            rows = paddle.concat([rows, paddle.zeros([1, *rows.shape[1:]], "float32")])
            chunks = paddle.gather(rows, tensors["padded"])
            return chunks.reshape([-1, self._width, *rows.shape[1:]]).transpose([0, 2, 1, 3])

        heads = _split_heads(shape, _convolve(inputs, tables, tensors))
        gates = inputs.log_decay.unsqueeze(2), inputs.beta.unsqueeze(2)
        make_terms = _token_terms if self._width == 1 else _chunk_terms
        terms = make_terms(*map(by_chunk, (*heads, *gates)))
        if tables:
            state = paddle.gather(tables.matrices, tensors["reads"])
        else:
            state = paddle.zeros([self._wave_sizes[0], *shape.state_shapes[0]], "float32")
        results = []
        for depth, wave in enumerate(zip(*(term.split(self._wave_sizes) for term in terms))):
            if f"parents {depth}" in tensors:
                state = paddle.gather(state, tensors[f"parents {depth}"])
            result, state = _advance(_Terms(*wave), state)
            results.append(result)
            if tables and f"writes {depth}" in tensors:
                written = paddle.gather(state, tensors[f"written {depth}"])
                paddle.scatter_(tables.matrices, tensors[f"writes {depth}"], written)
        rows = paddle.concat(results).transpose([0, 2, 1, 3]).flatten(0, 1)
        return paddle.gather(rows, tensors["original"])


class _Recomputed(PyLayer):
    """The rule as one node of the graph, which saves only its inputs.

    With a node for each wave, the order of a layer's gradients would depend on the batch, and ZeRO
    needs the same on all ranks.
    """

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        mixed, ctx.conv_weight, log_decay, beta, ctx.compute = arguments
        ctx.save_for_backward(mixed.contiguous(), log_decay.contiguous(), beta.contiguous())
        ctx.needs_grad = [not tensor.stop_gradient for tensor in arguments[:-1]]
        return ctx.compute(*arguments[:-1])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        mixed, log_decay, beta = ctx.saved_tensor()
        inputs = [tensor.detach() for tensor in (mixed, ctx.conv_weight, log_decay, beta)]
        for tensor in inputs:
            tensor.stop_gradient = False
        with paddle.enable_grad(), paddle.amp.auto_cast(False):
            grads = paddle.grad(ctx.compute(*inputs), inputs, gradient)
        return only_needed(grads, ctx.needs_grad)


def _cut_for_padding(layout: DeltaLayout) -> tuple[int, list[Chunk]]:
    """Return the widest chunks whose padding is no more than their tokens, with that width."""
    chunks = cut_chunks(layout, CHUNK_TOKENS)
    width = 1 << (max(chunk.stop - chunk.start for chunk in chunks) - 1).bit_length()
    while width * len(chunks) > 2 * len(layout.parents):
        width //= 2
        chunks = cut_chunks(layout, width)
    return width, chunks


def _waves(chunks: Sequence[Chunk]) -> list[list[int]]:
    """Group the chunks' numbers by how many chunks lie between them and their root."""
    depths: list[int] = []
    waves: dict[int, list[int]] = {}
    for number, chunk in enumerate(chunks):
        depths.append(depths[chunk.parent] + 1 if chunk.parent >= 0 else 0)
        waves.setdefault(depths[-1], []).append(number)
    return list(waves.values())


def _taps(parents: NDArray[np.int64], roots: list[int], kernel_size: int) -> NDArray[np.int64]:
    """Return the rows that each position convolves, oldest first, as [kernel size, positions].

    The rows are the positions' inputs, followed by the tail that each root starts from.
    """
    length, tail = len(parents), kernel_size - 1
    previous = np.append(parents, length - 1 + np.arange(len(roots) * tail))
    previous[roots] = length - 1 + tail * np.arange(1, len(roots) + 1)
    taps = [np.arange(length)]
    for _ in range(tail):
        taps.insert(0, previous[taps[0]])
    return np.array(taps)


def _convolve(
    inputs: DeltaInputs, tables: StateTables | None, tensors: Mapping[str, Tensor]
) -> Tensor:
    channels, _, kernel_size = inputs.conv_weight.shape
    if tables:
        tails = paddle.gather(tables.tails, tensors["reads"]).reshape([-1, channels])
    else:
        tails = paddle.zeros([tensors["reads"].shape[0] * (kernel_size - 1), channels], "float32")
    rows = paddle.concat([inputs.mixed, tails])
    if tables and "writes" in tensors:
        written = paddle.gather(rows, tensors["written tails"])
        paddle.scatter_(
            tables.tails, tensors["writes"], written.reshape([-1, kernel_size - 1, channels])
        )
    weights = inputs.conv_weight.reshape([channels, -1]).transpose([1, 0]).split([1] * kernel_size)
    total = inputs.mixed * weights[-1]
    for number, weight in enumerate(weights[:-1]):
        total = total + paddle.gather(rows, tensors[f"tap {number}"]) * weight
    return functional.silu(total)


def _split_heads(shape: DeltaShape, mixed: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return scaled queries, keys and values, each as [positions, value heads, dim]."""

    def unit(rows: Tensor) -> Tensor:
        rows = rows.reshape([-1, shape.key_heads, shape.key_dim])
        rows = rows * paddle.rsqrt(rows.square().sum(-1, keepdim=True) + NORM_EPSILON)
        # XPU has no gradient for `repeat_interleave`.
        repeated = paddle.concat([rows] * (shape.value_heads // shape.key_heads), axis=2)
        return repeated.reshape([-1, shape.value_heads, shape.key_dim])

    query, key, value = mixed.split(shape.widths, axis=1)
    value = value.reshape([-1, shape.value_heads, shape.value_dim])
    return unit(query) * shape.key_dim**-0.5, unit(key), value


class _Terms(NamedTuple):
    """What chunks can compute without their states, each as [chunks, value heads, ., .]."""

    #: U is `updates - erasing @ S`.
    updates: Tensor
    erasing: Tensor
    #: The result is `queries @ S + scores @ U`.
    queries: Tensor
    scores: Tensor
    #: The next state is `decay * S + keys' @ U`.
    decay: Tensor
    keys: Tensor


def _token_terms(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor
) -> _Terms:
    """Return the terms for chunks of one token, as in decoding."""
    decay, scores = log_decay.exp(), (query * key).sum(-1, keepdim=True)
    return _Terms(beta * value, beta * decay * key, decay * query, scores, decay, key)


def _chunk_terms(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor
) -> _Terms:
    width = key.shape[2]
    causal, below, *corners = _masks(width, paddle.get_device())
    # Each span is summed by itself. A difference of running sums would lose the small ones.
    spans = (log_decay * below).transpose([0, 1, 3, 2]).reshape([-1, width])
    spans = paddle.matmul(spans, causal, transpose_y=True).reshape([*key.shape[:3], width])
    decays = spans.exp().transpose([0, 1, 3, 2]) * causal
    from_start = (log_decay.transpose([0, 1, 3, 2]) * causal).sum(-1, keepdim=True).exp()
    overlaps = beta * paddle.matmul(key, key, transpose_y=True)
    solver = decays * _unit_lower_inverse(overlaps, causal - below, corners)
    return _Terms(
        updates=paddle.matmul(solver, beta * value),
        erasing=paddle.matmul(solver, beta * from_start * key),
        queries=from_start * query,
        scores=decays * paddle.matmul(query, key, transpose_y=True),
        decay=from_start[:, :, -1:],
        keys=decays[:, :, -1:].transpose([0, 1, 3, 2]) * key,
    )


def _unit_lower_inverse(matrices: Tensor, identity: Tensor, corners: list[Tensor]) -> Tensor:
    """Invert the identity plus what is below the diagonal, in blocks that double in size.

    The inverse of [[A, 0], [C, B]] has -B^-1 C A^-1 in its corner. A power series would need as few
    matmuls, but its terms grow beyond float32's precision where keys repeat.
    """
    inverse = identity - matrices * corners[0]
    for corner in corners[1:]:
        inverse = inverse - paddle.matmul(paddle.matmul(inverse, matrices * corner), inverse)
    return inverse


@cache
def _masks(width: int, device: str) -> list[Tensor]:
    """Return masks of the lower triangle with and without the diagonal, and of blocks' corners."""
    masks = [np.tri(width), np.tri(width, k=-1)]
    for level in range(width.bit_length() - 1):
        blocks = np.arange(width) >> level
        masks.append((blocks[:, None] == blocks + 1) & (blocks % 2 == 0))
    return [paddle.to_tensor(mask.astype(np.float32)) for mask in masks]


def _advance(terms: _Terms, state: Tensor) -> tuple[Tensor, Tensor]:
    """Return the results of some chunks, and the states after them."""
    updates = terms.updates - paddle.matmul(terms.erasing, state)
    result = paddle.matmul(terms.queries, state) + paddle.matmul(terms.scores, updates)
    return result, terms.decay * state + paddle.matmul(terms.keys, updates, transpose_x=True)
