"""Write the benchmarks' data: python benchmarks/workloads.py FOLDER

The text comes from GSM8K (OpenAI, MIT) and from LLaMA-Factory's demonstration sets (Apache-2.0;
each keeps its authors' terms). They are fetched into FOLDER/sources, unless they are there.
"""

import hashlib
import json
import random
import runpy
import sys
from pathlib import Path

import requests

_GSM8K = "openai/grade-school-math/HEAD/grade_school_math/data"
_DEMOS = "hiyouga/LLaMA-Factory/HEAD/data"
#: Its name here -> its path on GitHub, and the start of the SHA-256 of the copy that was measured.
SOURCES = {
    "gsm8k-train.jsonl": (f"{_GSM8K}/train.jsonl", "17f347dc51477c50"),
    "gsm8k-test.jsonl": (f"{_GSM8K}/test.jsonl", "3730d312f6e34405"),
    "alpaca_en_demo.json": (f"{_DEMOS}/alpaca_en_demo.json", "bcc37c64db1a739a"),
    "alpaca_zh_demo.json": (f"{_DEMOS}/alpaca_zh_demo.json", "d5a4be46ae70d23a"),
}
CORPUS_ROWS, RECEIPTS = 100_000, 16

#: Model-written, and as long as a deployed assistant's instructions.
TUTOR = """\
You work inside a practice book for children who are learning arithmetic. A child sends one word \
problem, and you show how it is solved. A parent may read along, so be exact.

Your method:
1. Find the quantity that is wanted, and the numbers that are given.
2. Reach it in small steps, and give each step a line of its own.
3. Put each sum between double angle brackets, as in <<2+3=5>>, because the book \
marks them by machine.
4. Stay with the problem's own units, and change them only where it says to.
5. Carry exact values from step to step. Round at the very end, if at all.
6. Close with #### and then the result alone, as a plain number.

Your manner:
- Prefer plain words to terms of art, and numbers to letters.
- Say nothing about how hard the problem is, or about how it was typed.
- Leave out hellos, compliments, little images and offers of more help.
- Show cents only where an amount has some.

Your limits:
- For anything but arithmetic, reply that this book cannot help with it.
- Where the problem lacks a number, name the missing one, and invent none.
- Never write back a child's name, school or home town.

Read the problem again, and see that your result answers it fully before you send it back."""


def source(folder, name):
    file, (path, digest) = folder / "sources" / name, SOURCES[name]
    if not file.exists():
        address = f"https://raw.githubusercontent.com/{path}"
        try:
            (reply := requests.get(address, timeout=60)).raise_for_status()
        except requests.RequestException as error:
            sys.exit(f"Cannot fetch {address} ({type(error).__name__}). Save it as {file}.")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(reply.content)
    if not hashlib.sha256(content := file.read_bytes()).hexdigest().startswith(digest):
        print(f"{file} is not the copy that the docs' figures are of.")
    return content


def problems(folder, split):
    rows = map(json.loads, source(folder, f"gsm8k-{split}.jsonl").splitlines())
    return [(row["question"], row["answer"]) for row in rows]


def instructions(folder, language):
    for row in json.loads(source(folder, f"alpaca_{language}_demo.json")):
        yield "\n".join((row["instruction"], row["input"])).strip(), row["output"].strip()


def row_of(exchanges, system=None):
    messages = [{"role": "system", "content": system}] * bool(system)
    for question, answer in exchanges:
        messages += [
            {"role": "user", "content": question},
            {"role": "assistant", "content": answer},
        ]
    return {"messages": messages}


def corpus(exchanges):
    """Every fifth row has three exchanges. Its number makes each message unlike all others."""
    used = 0
    for number in range(CORPUS_ROWS):
        places = range(used, used := used + (1 if number % 5 else 3))
        own = (exchanges[place % len(exchanges)] for place in places)
        yield row_of([f"({number}) {text}" for text in exchange] for exchange in own)


def imaged(folder):
    """Rows with four questions on each receipt, and rows that ask for all of it at once."""
    drawing = runpy.run_path(str(Path(__file__).parents[1] / "examples/draw_receipts.py"))
    chance, fields, whole = random.Random(0), [], []
    for number in range(RECEIPTS):
        facts, lines = drawing["invent"](chance)
        drawing["printed"](lines, chance).save(folder / (name := f"receipt-{number}.png"))
        asked = [(question, facts[fact], fields) for fact, question in drawing["QUESTIONS"].items()]
        for question, answer, rows in [*asked, ("Give it as JSON.", json.dumps(facts), whole)]:
            rows.append(row_of([(f"<image>{question}", answer)]) | {"images": [name]})
    return {"fields": fields, "extract": whole}


def write_workloads(folder):
    train = problems(folder, "train")
    workloads = {
        "math": (row_of([one]) for one in train[:256]),
        "tutor": (row_of([one], TUTOR) for one in train[:256]),
        "math-eval": (row_of([one]) for one in problems(folder, "test")[:64]),
        "corpus": corpus([*train, *instructions(folder, "en"), *instructions(folder, "zh")]),
        **imaged(folder),
    }
    for name, rows in workloads.items():
        with (folder / f"{name}.jsonl").open("w", encoding="utf-8") as file:
            for row in rows:
                print(json.dumps(row, ensure_ascii=False), file=file)


if __name__ == "__main__":
    write_workloads(Path(sys.argv[1]))
