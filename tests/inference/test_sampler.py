"""The sampler beside a plain implementation that sorts every row, on both kinds of logits."""

import numpy as np
import paddle
import pytest

from erniekit.inference import sampler
from erniekit.inference.sampler import SamplingRow, sample
from erniekit.inference.sampling_params import SamplingParams
from erniekit.ops.cpu.logits import CpuLogits
from erniekit.ops.logits import Logits

SHARES = np.array([0.1, 0.3, 0.02, 0.15, 0.2, 0.06, 0.04, 0.13])


@pytest.fixture(params=[CpuLogits, Logits])
def on_device(request):
    return lambda rows: request.param(paddle.to_tensor(np.array(rows, np.float32)))


def expected_shares(logits, temperature=1, top_k=0, top_p=1, allowed=None):
    order = [token for token in np.argsort(-logits) if allowed is None or token in allowed]
    weights = {
        t: np.exp((logits[t] - logits[order[0]]) / temperature) for t in order[: top_k or None]
    }
    kept = {}
    for token, weight in weights.items():
        kept[token] = weight
        if sum(kept.values()) >= top_p * sum(weights.values()):
            break
    return [kept.get(token, 0) / sum(kept.values()) for token in range(len(logits))]


def bitmask(allowed, size):
    return np.packbits(np.isin(np.arange(size), allowed), bitorder="little")


@pytest.mark.parametrize("candidates", [2, 256])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.5},
        {"top_k": 2},
        {"top_k": 5, "top_p": 0.8},
        {"top_k": 99},
        {"top_p": 0.4},
        {"top_p": 0.6},
        {"top_p": 0.9, "temperature": 3},
        {"top_p": 0},
        {"temperature": 1e-4},
        {"allowed": [0, 2, 5, 7], "top_p": 0.8},
        {"allowed": [2, 6], "temperature": 1e300},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("error")
def test_draws_follow_their_distribution(on_device, settings, candidates, monkeypatch):
    monkeypatch.setattr(sampler, "CANDIDATES", candidates)
    given = {"temperature": 1, **settings}
    allowed = given.pop("allowed", None)
    params, logits = SamplingParams(**given), np.log(SHARES)
    row = SamplingRow(
        params, random=np.random.default_rng(0), allowed=allowed and bitmask(allowed, 8)
    )
    tokens = [token.token_id for token in sample(on_device([logits] * 2500), [row] * 2500)]
    found, expected = (
        np.bincount(tokens, minlength=8) / 2500,
        expected_shares(logits, allowed=allowed, **given),
    )
    np.testing.assert_allclose(found, expected, atol=0.03)
    assert not found[np.equal(expected, 0)].any()


def test_a_draw_fetches_its_row_only_if_the_candidates_do_not_decide_it(monkeypatch):
    fetched, logits = [], np.random.RandomState(0).normal(0, 4, (200, 20_000))
    monkeypatch.setattr(Logits, "row", lambda _, row: fetched.append(row) or logits[row])
    row = SamplingRow(SamplingParams(temperature=1), random=np.random.default_rng(0))
    sample(Logits(paddle.to_tensor(logits, "float32")), [row] * 200)
    weights = np.sort(np.exp(logits))
    beyond = weights[:, : -sampler.CANDIDATES].sum(1) / weights.sum(1)
    assert len(fetched) == pytest.approx(beyond.sum(), abs=8) and 0 < len(fetched) < 20


@pytest.mark.parametrize("seed", range(3))
def test_mixed_rows_get_what_plain_arithmetic_gives(on_device, seed):
    draw = np.random.RandomState(seed)
    size = 5003 if seed else 21
    logits, rows, expected = draw.normal(0, 2, (40, size)).astype(np.float32), [], []
    for values in logits:
        order = np.argsort(-values)
        prompt, answer = draw.choice(order[:9], 4), draw.choice(order[:9], draw.randint(8))
        options = {
            "logit_bias": {int(token): draw.uniform(-3, 3) for token in draw.choice(order[:9], 2)},
            "repetition_penalty": draw.uniform(0.5, 2),
            "frequency_penalty": draw.uniform(-1, 1),
            "presence_penalty": draw.uniform(-1, 1),
            "top_logprobs": draw.randint(1, 21),
        }
        params = SamplingParams(**{k: v for k, v in options.items() if draw.rand() < 0.5})
        allowed = draw.choice(order[:20], 5) if draw.rand() < 0.5 else None
        mask = None if allowed is None else bitmask(allowed, allowed.max() + 1 + draw.randint(99))
        ids = np.array([1 << 31, *prompt, *answer])  # The first is an image's hash token.
        rows.append(SamplingRow(params, None, None, ids, 5, mask))
        scores = {}
        for token in order[:20] if allowed is None else allowed:
            score = values[token] + (params.logit_bias or {}).get(token, 0)
            if token in ids:
                score *= params.repetition_penalty ** (-1 if score > 0 else 1)
            count = list(answer).count(token)
            scores[token] = (
                score - count * params.frequency_penalty - bool(count) * params.presence_penalty
            )
        expected.append(max(scores, key=scores.get))
    results = sample(on_device(logits), rows)
    assert [token.token_id for token in results] == expected
    for values, row, (token, logprob, top) in zip(logits.astype(float), rows, results):
        if row.params.top_logprobs:
            logprobs = values - np.log(np.exp(values).sum())
            likeliest = np.argsort(-values)[: row.params.top_logprobs]
            assert logprob == pytest.approx(logprobs[token], abs=1e-5)
            np.testing.assert_allclose(top, [*zip(likeliest, logprobs[likeliest])], atol=1e-5)


@pytest.mark.filterwarnings("error")
def test_a_row_that_is_not_finite_fails_alone(on_device):
    logits = on_device([[0, np.nan], [0, 9], [np.inf, -np.inf]])
    params = SamplingParams(temperature=0.1, logprobs=True, logit_bias={0: 1})
    first, second, third = sample(logits, [SamplingRow(params, random=params.generator())] * 3)
    assert (first, second.token_id, third) == (None, 1, None)
