"""Logprobs, `n` answers, given answers and confidence, beside `transformers` and plain passes."""

import json
import math
import random

import numpy as np
import pytest
from peer import cases
from support import images
from support.models import load, logits, rows_for
from support.pupil import KNOWN, SYSTEM
from support.rows import chat

from erniekit import ConfigError, DataError, Engine
from erniekit.data.tokenization.tokenizer import Tokenizer
from erniekit.data.tokenization.vocabulary import as_list
from erniekit.inference import scheduler
from erniekit.inference.request import ScoringRequest
from erniekit.inference.sampling_params import SamplingParams
from erniekit.inference.scheduler import Scheduler

CHOICES = ["the cat", "the dog", "the", "red", "猫", "<|im_end|>"]


@pytest.fixture(scope="module")
def engine(model):
    return Engine(model, device="cpu", batch_size=4)


def log_softmax(values):
    values = np.asarray(values, float)
    return values - np.logaddexp.reduce(values, -1, keepdims=True)


def plain_logprobs(folder, prompt, answer):
    rows = log_softmax(logits(load(folder), [*prompt, *answer]))[len(prompt) - 1 : -1]
    return rows[np.arange(len(answer)), answer]


@pytest.mark.parametrize("name", cases.TEXT_FAMILIES)
def test_logprobs_equal_transformers(model, name, monkeypatch):
    monkeypatch.setattr(scheduler, "_SCORED_TOKENS", 7)
    monkeypatch.setattr(scheduler, "PREFILL_CHUNK_TOKENS", 30)
    folder, ids = cases.family_folder(name), cases.IDS
    theirs = log_softmax(cases.expected_arrays(folder)["logits"])
    given = [
        ScoringRequest(ids[:start], ids[start:end], top_logprobs=3)
        for start, end in ((40, 90), (1, 150), (60, 61))
    ]
    sampled = rows_for(model, [ids[:5], ids[:70]], max_new_tokens=1, temperature=2, top_logprobs=3)
    list(Scheduler(load(folder), 4, 999).answer([*given, *sampled]))
    for request, start, length in zip([*given, *sampled], (40, 1, 60, 5, 70), (50, 149, 1, 1, 1)):
        assert len(request.logprobs) == length
        for (token, logprob, top), row in zip(request.logprobs, theirs[start - 1 :]):
            likeliest = np.argsort(-row)[:3]
            assert logprob == pytest.approx(row[token], abs=1e-3)
            np.testing.assert_allclose(top, [*zip(likeliest, row[likeliest])], atol=1e-3)
    assert [token.token_id for token in given[1].logprobs] == ids[1:]


def test_n_answers_share_one_prefill_and_are_seeded_one_by_one(engine, model):
    prompt, drawn = cases.IDS[:100], {"temperature": 1, "seed": 3, "max_new_tokens": 5}
    before = engine._scheduler.computed
    nine = engine.generate_ids([prompt], n=9, logprobs=True, **drawn)
    assert engine._scheduler.computed - before == 99 + sum(len(c.token_ids) for c in nine)
    assert len({tuple(completion.token_ids) for completion in nine}) == 9
    three = engine.generate_ids([prompt, [1]], n=3, **drawn)[:3]
    assert [c.token_ids for c in three] == [c.token_ids for c in nine[:3]]
    for ids, logprobs, _ in nine:
        expected = plain_logprobs(model, prompt, ids)
        np.testing.assert_allclose([token.logprob for token in logprobs], expected, atol=1e-3)


def test_generate_ids_decodes_nothing_and_keeps_the_stop_token(pupil, tokenizer, monkeypatch):
    engine = Engine(pupil, device="cpu")
    prompt = as_list(engine.encode("red?").token_ids)
    assert engine.processor.reply_parser
    monkeypatch.setattr(Tokenizer, "decode", None)
    [completion] = engine.generate_ids(np.array([prompt]))
    assert completion == (tokenizer.encode("yes<|im_end|>").ids, None, "stop")
    for wrong in ([], [-1], [320], ["a"]):
        with pytest.raises(DataError, match=r"Prompt 1: .*token id"):
            engine.generate_ids([wrong])


def test_a_given_answer_has_the_loss_that_evaluation_gives_it(cli, engine, model, data):
    prompts, answers = (
        ["the cat?", chat("a", "b", "c")["messages"]],
        ["red <|im_end|>", "<think>hm</think>猫"],
    )
    rows = [chat(prompts[0], answers[0]), chat("a", "b", "c", answers[1])]
    rows[1]["messages"][1]["weight"] = 0
    words = [f"eval_dataset_path={data(rows)}", "eval_metrics=none", "--json"]
    evaluated = json.loads(cli("eval", model, *words))
    scored = [token for answer in engine.score(prompts, answers) for token in answer]
    assert len(scored) == evaluated["trained_tokens"]
    assert -np.mean([token.logprob for token in scored]) == pytest.approx(
        evaluated["eval_loss"], abs=1e-4
    )
    [answer] = engine.generate(["red"], logprobs=True, max_new_tokens=4)
    [again] = engine.score(["red"], [answer.token_ids])
    np.testing.assert_allclose([t[:2] for t in again], [t[:2] for t in answer.logprobs], atol=1e-4)


def test_confidence_is_the_answers_probability_after_its_reasoning(pupil, tokenizer):
    engine = Engine(pupil, device="cpu")
    plain, reasoned = engine.generate(["hi?", "why?"], confidence=True)
    for answer, question, reasoning in (
        (plain, "hi?", ""),
        (reasoned, "why?", "<think>\nhm so\n</think>\n\n"),
    ):
        ids = [*answer.token_ids, tokenizer.token_to_id("<|im_end|>")]
        logprobs = plain_logprobs(pupil / "model", as_list(engine.encode(question).token_ids), ids)
        [skipped] = [n for n in range(len(ids)) if tokenizer.decode(ids[:n]) == reasoning]
        assert answer.confidence == pytest.approx(math.exp(logprobs[skipped:].sum()), rel=1e-4)
    assert plain.text == KNOWN["hi?"] and plain.logprobs is None
    assert engine.generate(["why?"], confidence=True, max_new_tokens=9)[0].confidence == 0


def test_confidence_under_choices_is_a_share_of_all_whole_choices(engine, model, tokenizer):
    draw, stop = random.Random(0), tokenizer.token_to_id("<|im_end|>")
    questions = [" ".join(draw.choices(CHOICES[:4], k=20)) for _ in range(6)]
    spelled = [
        [n for part in choice.partition("|") for n in tokenizer.encode(part).ids]
        for choice in CHOICES
    ]
    before = engine._scheduler.computed
    greedy = engine.generate(questions, choices=CHOICES, confidence=True, logprobs=True)
    prompts = [as_list(engine.encode(question).token_ids) for question in questions]
    choice_tokens = sum(len(ids) + 1 for ids in spelled)
    assert engine._scheduler.computed - before < sum(map(len, prompts)) + 6 * (choice_tokens + 12)
    drawn = engine.generate(questions, choices=CHOICES, confidence=True, temperature=1, seed=0)
    for prompt, best, other in zip(prompts, greedy, drawn):
        totals = [plain_logprobs(model, prompt, [*ids, stop]).sum() for ids in spelled]
        shares = dict(zip(CHOICES, np.exp(log_softmax(totals))))
        assert best.text == max(shares, key=shares.get)
        assert sum(token.logprob for token in best.logprobs) == pytest.approx(max(totals), abs=1e-3)
        for answer in (best, other):
            assert answer.confidence == pytest.approx(shares[answer.text], rel=1e-3)
    assert [a.text for a in engine.generate(questions, choices=CHOICES)] == [a.text for a in greedy]
    assert "".join(engine.stream(questions[0], choices=CHOICES)) == greedy[0].text
    token_by_token = engine.generate(questions, choices=CHOICES, temperature=1, top_k=1)
    assert [answer.text for answer in token_by_token] != [answer.text for answer in greedy]


def test_choices_are_scored_after_the_reasoning(pupil):
    engine, choices = Engine(pupil, device="cpu"), ["yes", "Because.", "no"]
    [answer] = engine.generate(["why?"], choices=choices, confidence=True)
    whole = [f"<think>\nhm so\n</think>\n\n{choice}" for choice in choices]
    totals = [sum(t.logprob for t in tokens) for tokens in engine.score(["why?"] * 3, whole)]
    assert (answer.reasoning, answer.text) == ("hm so", "Because.")
    assert 1 - answer.confidence == pytest.approx(1 - math.exp(log_softmax(totals)[1]), rel=1e-2)
    [cut] = engine.generate(["why?"], choices=choices, confidence=True, max_new_tokens=9)
    assert (cut.text, cut.finish_reason, cut.confidence) == ("", "length", 0)
    assert SYSTEM in engine.processor.tokenizer.decode(as_list(engine.encode("why?").token_ids))


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize("family", images.KINDS)
def test_choices_are_scored_with_the_prompts_image(vision_models, family):
    engine, choices = Engine(vision_models[family], device="cpu"), ["red", "sat", "cat"]
    rows = [{"prompt": "<image>what?", "images": [images.drawn(n)]} for n in range(2)]
    answers = engine.generate(rows, choices=choices, confidence=True)
    for row, answer in zip(rows, answers):
        totals = [sum(t.logprob for t in tokens) for tokens in engine.score([row] * 3, choices)]
        assert answer.confidence == pytest.approx(np.exp(log_softmax(totals)).max(), rel=1e-3)
    assert answers[0].confidence != answers[1].confidence


def test_an_aborted_request_takes_its_choices_along(engine):
    sampling = SamplingParams(choices=[str(n) for n in range(30)], confidence=True)
    [request] = engine.build_requests(engine.encode("q"), sampling)
    with engine.computing(), engine.submitted([request]):
        while not any(choice.finish_reason for choice in request.follow_ups):
            engine.step()
    assert not engine._scheduler and not request.finish_reason


@pytest.mark.parametrize(
    ("sampling", "words"),
    [
        ({"logit_bias": {320: 1}}, "logit_bias: 320 is no token id"),
        ({"top_logprobs": 21}, "top_logprobs"),
        ({"choices": "auto"}, "no list of them"),
        ({"choices": "yes；no"}, "not two or more choices"),
        ({"choices": ["a", " "]}, "none that is empty"),
        ({"choices": ["a"], "regex": "a"}, "one constraint"),
        ({"json_schema": "gone.json"}, "gone.json: No such file"),
        ({"json_schema": {"name": "Ann"}}, "no JSON schema"),
        ({"tool_choice": "required"}, "there are no tools"),
    ],
)
def test_wrong_parameters_are_named(engine, sampling, words):
    with pytest.raises(ConfigError, match=words):
        engine.generate(["q"], **sampling)
