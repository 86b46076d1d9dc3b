"""Continuous batching: whatever the batch does, each request gets the answer it would get alone."""

import random

import numpy as np
import paddle
import pytest
from peer import cases
from support.marks import slow
from support.models import load, logits, rows_for, sequence, spy_on_logits

from erniekit import Engine
from erniekit.inference import scheduler, state_cache
from erniekit.inference.kv_cache import KVCache
from erniekit.inference.request import ScoringRequest
from erniekit.inference.scheduler import Scheduler
from erniekit.ops import kv_attention
from erniekit.ops.reference import Ops

RECURRENT = cases.family_folder("qwen3_5_text")


def answer_ids(row):
    return row.detokenizer.token_ids


@pytest.mark.parametrize(("most_rows", "most_tokens"), [slow(1, 10_000), (5, 400), (32, 10_000)])
@pytest.mark.parametrize("name", cases.TEXT_CASES)
def test_greedy_answers_equal_transformers(model, name, most_rows, most_tokens):
    rows = rows_for(model, cases.PROMPTS, max_new_tokens=cases.ANSWER_LENGTH)
    list(Scheduler(load(cases.family_folder(name)), most_rows, most_tokens).answer(rows))
    assert [" ".join(map(str, answer_ids(row))) for row in rows] == cases.golden("greedy")[name]


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("is_gathered", [False, True])
@pytest.mark.parametrize("seed", range(8))
def test_requests_that_come_and_go_get_the_logits_of_a_plain_pass(
    model, seed, is_gathered, monkeypatch
):
    check_random_requests(model, load(model), seed, is_gathered, monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("is_gathered", [False, True])
@pytest.mark.parametrize("seed", range(1, 7))
def test_recurrent_requests_that_come_and_go_get_the_logits_of_a_plain_pass(
    model, seed, is_gathered, monkeypatch
):
    loaded = load(RECURRENT)
    if is_gathered:
        monkeypatch.setattr(loaded.ops, "gated_delta", Ops().gated_delta)
    monkeypatch.setattr(state_cache, "MIN_SAVED_TOKENS", [1, 3, 16][seed % 3])
    engine = check_random_requests(model, loaded, seed, is_gathered, monkeypatch)
    list(engine.answer([]))
    states = engine._cache.states
    assert len(states._kept) + len(states._free) == states._rows - 1 <= 2 * engine._max_requests + 2


def check_random_requests(model, loaded, seed, is_gathered, monkeypatch):
    draw = random.Random(seed)
    if is_gathered:
        monkeypatch.setattr(loaded.ops, "kv_attention", lambda layout: None)
    monkeypatch.setattr(scheduler, "_SPARE_SLOTS", 1 + seed)
    monkeypatch.setattr(scheduler, "PREFILL_CHUNK_TOKENS", draw.choice([5, 17, 512]))
    monkeypatch.setattr(kv_attention, "_WORTH_A_GROUP", draw.choice([2, 30]))
    monkeypatch.setattr(kv_attention, "_MAX_QUERIES", 7)
    monkeypatch.setattr(kv_attention, "_SMALL_MASK", 100)
    monkeypatch.setattr(scheduler, "_RESERVED_TOKENS", 1)
    drawn_from = spy_on_logits(monkeypatch, lambda: draw.randrange(3))
    engine, rows = (
        Scheduler(loaded, draw.randint(1, 6), draw.choice([10, 80, 999]), preempts=seed % 2),
        [],
    )
    checked = 0
    while checked < 120:
        for _ in range(draw.choice([0, 0, 1, 3]) if len(engine) < 9 else 0):
            start = draw.choice(rows).ids.tolist() if rows else []
            prompt = start[: draw.randint(0, 60)] + draw.choices(range(3), k=draw.randint(0, 25))
            rows += rows_for(model, [prompt or [1]], max_new_tokens=draw.randint(1, 9))
            engine.add(rows[-1])
        if rows and draw.random() < 0.3:  # Others may be waiting for it to compute their prefix.
            engine.remove(draw.choice(rows[-6:]))
        drawn_from.clear()
        for row, scores in zip(engine.step(), drawn_from, strict=True):
            context = row.ids[: row.prompt_length + len(row.token_ids) - 1]
            np.testing.assert_allclose(scores, logits(loaded, context)[-1], rtol=0, atol=2e-4)
            checked += 1
    return engine


def test_a_shared_prefix_is_prefilled_once_and_stays_in_the_prefix_cache(model):
    engine, prefix = Scheduler(load(model), 4, 999), cases.IDS[:100]
    for first in (0, 10):
        rows = rows_for(
            model, [[*prefix, n, n] for n in range(first, first + 10)], max_new_tokens=1
        )
        list(engine.answer(rows))
    assert engine.computed == 100 + 20 * 2


@pytest.mark.parametrize(("most_rows", "times"), [(4, 1), (1, 2)])
def test_a_shared_prefix_keeps_its_state_while_those_of_other_prompts_are_evicted(
    model, most_rows, times
):
    """Alone in its batch, the first request is past the prefix before the second one shows it."""
    engine, prefix = Scheduler(load(RECURRENT), most_rows, 999), cases.IDS[:100]
    prompts = [[*prefix, n, n, n] for n in range(30)]
    list(engine.answer(rows_for(model, prompts, max_new_tokens=2)))
    assert engine.computed == times * 100 + 30 * 4


@pytest.mark.parametrize("most_rows", [1, 3, 8])
def test_the_answers_of_one_prompt_and_the_next_turn_start_from_kept_states(model, most_rows):
    engine = Scheduler(load(RECURRENT), most_rows, 999)
    rows = rows_for(model, [cases.IDS[:100]] * 8, max_new_tokens=5, temperature=1, seed=0)
    *_, last = engine.answer(rows)
    assert engine.computed == 99 + 8 * 5
    list(engine.answer(rows_for(model, [[*last.ids, 1, 2, 3]], max_new_tokens=1)))
    assert engine.computed == 99 + 8 * 5 + 3


def test_choices_start_from_the_state_after_their_prompt(tmp_path):
    engine = Engine(cases.with_tokenizer("qwen3_5_text", tmp_path / "model"), device="cpu")
    questions, choices = [f"{n} the cat sat on " * 20 for n in range(5)], list("abcdef")
    answers = engine.generate(questions, choices=choices, confidence=True)
    prompts = sum(engine.check_length(engine.encode(question)) for question in questions)
    assert engine._scheduler.computed <= prompts + 5 * (1 + 2 * len(choices))
    for question, answer in zip(questions, answers):
        scores = engine.score([question] * len(choices), choices)
        shares = np.exp([sum(token.logprob for token in tokens) for tokens in scores])
        assert answer.confidence == pytest.approx(shares.max() / shares.sum(), rel=1e-3)


def test_a_state_that_is_not_finite_reaches_no_later_request():
    loaded, prefix = load(cases.family_folder("qwen3_5_moe_text")), cases.IDS[:40]
    with paddle.no_grad():
        loaded.stack.embed_tokens.weight[0] = float("nan")
    engine = Scheduler(loaded, 1, 999)
    broken, sound = ScoringRequest([*prefix, 5], [0, 1]), ScoringRequest([*prefix, 5], [7])
    list(engine.answer([broken, sound]))
    assert broken.finish_reason == "error"
    expected = loaded(sequence(loaded, [*prefix, 5, 7]))[-2].item()
    assert sound.logprobs[0].logprob == pytest.approx(expected, abs=1e-4)


def test_a_finished_request_is_replaced_in_the_next_pass(model):
    engine = Scheduler(load(model), 2, 999)
    rows = [
        rows_for(model, [[n]], max_new_tokens=most)[0] for n, most in enumerate((9, 2, 2, 2, 2))
    ]
    for row in rows:
        engine.add(row)
    passes = [len(engine.step()) for _ in range(9)]
    assert passes == [2] * 8 + [1] and not engine


def test_the_kv_cache_keeps_to_its_limit_and_is_allocated_once(model, monkeypatch):
    sizes, grow = [], KVCache.grow
    monkeypatch.setattr(KVCache, "grow", lambda self, size: sizes.append(size) or grow(self, size))
    rows = rows_for(model, [[n] * 20 for n in range(40)], max_new_tokens=20)
    assert len(list(Scheduler(load(model), 32, 200).answer(rows))) == 40 and sizes == [200]


def test_a_request_may_exceed_the_kv_cache_limit_and_the_rope_table(model):
    ids = (cases.IDS * 14)[:2045]
    [row] = Scheduler(load(model), 1, 64).answer(rows_for(model, [ids], max_new_tokens=6))
    assert logits(load(model), row.ids)[2044:].argmax(1).tolist() == answer_ids(row)


def test_a_seed_gives_the_same_draws_in_any_batch(model):
    def answers(most_rows, seed):
        rows = rows_for(model, [[1, 2]] * 6, max_new_tokens=8, temperature=1.5, seed=seed)
        list(Scheduler(load(model), most_rows, 999).answer(rows))
        return [tuple(answer_ids(row)) for row in rows]

    assert answers(1, 5) == answers(4, 5) != answers(4, 6)
    assert len(set(answers(4, 5))) == 6


@pytest.mark.parametrize("earlier_passes", [0, 1])
def test_a_kv_cache_that_did_not_fit_is_not_kept(model, monkeypatch, earlier_passes):
    engine, empty = Scheduler(load(model), 4, 10_000), paddle.empty

    def scarce(shape, dtype):
        if np.prod(shape) > 5000:
            raise MemoryError
        return empty(shape, dtype)

    monkeypatch.setattr(paddle, "empty", scarce)
    small, alone = (rows_for(model, [[1, 2, 3]], max_new_tokens=5)[0] for _ in range(2))
    [large] = rows_for(model, [[4]], max_new_tokens=5000)
    engine.add(small)
    for _ in range(earlier_passes):
        engine.step()
    engine.add(large)
    with pytest.raises(MemoryError):
        engine.step()
    engine.remove(large)
    assert list(engine.answer([])) == [small]
    list(Scheduler(load(model), 1, 99).answer([alone]))
    assert answer_ids(small) == answer_ids(alone)


def test_a_long_request_holds_up_no_other(model, monkeypatch):
    monkeypatch.setattr(scheduler, "_RESERVED_TOKENS", 4)
    monkeypatch.setattr(scheduler, "PREFILL_CHUNK_TOKENS", 8)
    engine = Scheduler(load(model), 4, 40, preempts=True)
    [long], [short] = (
        rows_for(model, [prompt], max_new_tokens=limit)
        for prompt, limit in (([1] * 200, 10_000), ([2, 3], 2))
    )
    engine.add(long)
    engine.step()
    engine.add(short)
    engine.step(), engine.step()
    assert short.finish_reason and not long.token_ids


def test_one_clients_many_prompts_hold_up_no_others_prefill(model, monkeypatch):
    monkeypatch.setattr(scheduler, "PREFILL_CHUNK_TOKENS", 20)
    engine = Scheduler(load(model), 8, 9999, preempts=True)
    *many, other = rows_for(model, [*([n] * 19 for n in range(30)), [40] * 20], max_new_tokens=1)
    for row in many:
        row.group = "one client"
        engine.add(row)
    engine.step()
    engine.add(other)
    engine.step(), engine.step()
    assert other.finish_reason


@pytest.mark.parametrize("is_recurrent", [False, True])
def test_a_preempted_request_gets_the_same_answer(model, is_recurrent, monkeypatch):
    loaded = load(RECURRENT if is_recurrent else model)
    monkeypatch.setattr(scheduler, "_RESERVED_TOKENS", 1)
    answers, computed = [], []
    for most_tokens in (999, 30):
        rows = rows_for(model, [[1], [2], [3]], max_new_tokens=25, temperature=1, seed=0)
        list((engine := Scheduler(loaded, 3, most_tokens, preempts=True)).answer(rows))
        answers.append(list(map(answer_ids, rows)))
        computed.append(engine.computed)
    assert answers[0] == answers[1] and computed[0] < computed[1]


@pytest.mark.parametrize(("most_rows", "most_tokens"), [(4, 9999), (99, 60)])
def test_a_large_group_holds_up_no_other(model, monkeypatch, most_rows, most_tokens):
    monkeypatch.setattr(scheduler, "_RESERVED_TOKENS", 8)

    def group():
        rows = rows_for(model, [[1, 2]] * 20, max_new_tokens=12, temperature=1, seed=0)
        for row in rows:
            row.group = "one client"
        return rows

    engine, crowded, alone = (
        Scheduler(load(model), most_rows, most_tokens, preempts=True),
        group(),
        group(),
    )
    for row in crowded:
        engine.add(row)
    engine.step()
    engine.add(*rows_for(model, [[3] * 9], max_new_tokens=9))
    assert sum(row not in crowded for row in engine.step()) == 1
    list(engine.answer([])), list(Scheduler(load(model), 20, 9999).answer(alone))
    assert list(map(answer_ids, crowded)) == list(map(answer_ids, alone))
