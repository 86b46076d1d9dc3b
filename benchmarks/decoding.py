"""What sampling, logprobs and a schema cost in tokens a second, beside greedy decoding.

python benchmarks/decoding.py

Answers of other lengths would make batches of other sizes. So only passes with a full batch are
timed, at equal positions, and the ways take turns pass by pass. It then samples answers under a
nested schema, and validates them with `jsonschema`.
"""

import argparse
import json
import time
from collections import Counter
from functools import partial

import jsonschema
from measure import MODEL

from erniekit import Engine
from erniekit.inference.sampling_params import SamplingParams
from erniekit.inference.targets import ModelLoader, Target
from erniekit.utils.cpu import freed_memory_kept

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "address": {
            "type": "object",
            "properties": {
                "city": {"type": "string"},
                "zip": {"type": "string", "pattern": "^[0-9]{5}$"},
            },
            "required": ["city", "zip"],
            "additionalProperties": False,
        },
        "pets": {
            "type": "array",
            "minItems": 2,
            "items": {
                "type": "object",
                "properties": {
                    "kind": {"enum": ["cat", "dog", "fish"]},
                    "name": {"type": "string", "maxLength": 20},
                    "vaccinated": {"type": "boolean"},
                },
                "required": ["kind", "name", "vaccinated"],
                "additionalProperties": False,
            },
        },
    },
    "required": ["name", "age", "address", "pets"],
    "additionalProperties": False,
}
WAYS = {
    "greedy": {},
    "top_p 0.9": {"temperature": 1, "top_p": 0.9},
    "logprobs": {"logprobs": True},
    "logprobs, top 20": {"top_logprobs": 20},
    "penalties": {"frequency_penalty": 0.5, "repetition_penalty": 1.1},
    "schema": {"json_schema": PERSON},
}
PASSES = 60


def question(number):
    return f"Invent person number {number}, with an address and two pets. Answer in JSON."


def time_ways(new_engine, rows, seed):
    """Return each way's seconds for the same passes, of which they make one each in turn."""
    engines, requests = {name: new_engine() for name in WAYS}, []
    for name, engine in engines.items():
        sampling = SamplingParams(seed=seed, **WAYS[name])
        prompts = [
            engine.encode(f"Write a long story about {number + 2} cats.") for number in range(rows)
        ]
        own = [engine.build_requests(p, sampling, n)[0] for n, p in enumerate(prompts)]
        for request in own:
            engine.submit(request)
        while not all(len(request.token_ids) > 1 for request in own):
            engine.step()  # The prefill, and the capture of the decode graph.
        requests += own
    seconds = {name: [] for name in WAYS}
    while len(seconds["greedy"]) < PASSES and not any(r.finish_reason for r in requests):
        for name, engine in engines.items():
            start = time.perf_counter()
            engine.step()
            seconds[name].append(time.perf_counter() - start)
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 32])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--answers", type=int, default=200, help="to validate")
    options = parser.parse_args()
    loader = ModelLoader(Target.from_path(options.model, {}))
    model = loader.load(merge_adapter=True)
    new_engine = partial(Engine.from_model, model, loader.processor, loader.runtime)
    for rows in options.batch_sizes:
        with new_engine().computing(), freed_memory_kept(for_long=True):
            rounds = [time_ways(new_engine, rows, seed) for seed in range(options.rounds)]
        passes = sum(len(seconds["greedy"]) for seconds in rounds)
        speeds = {name: rows * passes / sum(sum(s[name]) for s in rounds) for name in WAYS}
        for name, speed in speeds.items():
            cost = 1 - speed / speeds["greedy"]
            print(f"batch {rows}, {name}: {speed:.1f} tokens/s in {passes} passes, cost {cost:.1%}")

    engine = new_engine()
    prompts = [question(number) for number in range(options.answers)]
    answers = engine.generate(
        prompts, json_schema=PERSON, temperature=1, seed=0, max_new_tokens=200
    )
    for answer in answers:
        if answer.finish_reason != "length":
            jsonschema.validate(json.loads(answer.text), PERSON)
    print(f"Valid or cut off: {dict(Counter(answer.finish_reason for answer in answers))}")


if __name__ == "__main__":
    main()
