"""Draws made-up receipts, with questions about them, for configs/vision.yaml.

python examples/draw_receipts.py output/receipts
"""

import argparse
import datetime
import json
import random
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

OWNERS = ("Alder", "Birch", "Cedar", "Elm", "Hazel", "Linden", "Maple", "Rowan", "Willow")
TRADES = ("Cafe", "Deli", "Florist", "Garage", "Market", "Pharmacy", "Stationery")
GOODS = ("Batteries", "Candles", "Coffee", "Envelopes", "Honey", "Lemons", "Pencils", "Rice")
QUESTIONS = {
    "seller": "Who is the seller?",
    "day": "On which day was it issued? Answer as YYYY-MM-DD.",
    "invoice": "What is the invoice number?",
    "due": "How much is due?",
}
LINE_HEIGHT, MARGIN = 34, 24


def invent(chance):
    """A receipt's facts, and its printed lines."""
    day = datetime.date(2025, 1, 1) + datetime.timedelta(chance.randrange(700))
    prices = {good: chance.randrange(80, 3000) / 100 for good in chance.sample(GOODS, 3)}
    facts = {
        "seller": f"{chance.choice(OWNERS)} {chance.choice(TRADES)}",
        "day": day.isoformat(),
        "invoice": f"{chance.choice('ABKRT')}-{chance.randrange(1000, 10_000)}",
        "due": f"{sum(prices.values()):.2f}",
    }
    lines = [facts["seller"].upper(), f"Invoice {facts['invoice']}", day.strftime("%d.%m.%Y"), ""]
    lines += [f"{good}\t{price:.2f}" for good, price in prices.items()]
    return facts, [*lines, "", f"Amount due\t{facts['due']}"]


def printed(lines, chance):
    size = chance.randrange(340, 460), 2 * MARGIN + LINE_HEIGHT * len(lines)
    paper = Image.new("L", size, chance.randrange(235, 256))
    pen, font = ImageDraw.Draw(paper), ImageFont.load_default(chance.randrange(22, 27))
    for number, line in enumerate(lines):
        words, _, amount = line.partition("\t")
        height = MARGIN + number * LINE_HEIGHT
        pen.text((MARGIN, height), words, 0, font)
        pen.text((size[0] - MARGIN - pen.textlength(amount, font), height), amount, 0, font)
    return paper.rotate(chance.uniform(-2, 2), Image.Resampling.BICUBIC, fillcolor=255)


def write_split(folder, split, count):
    chance = random.Random(split)
    with (folder / f"{split}.jsonl").open("w") as rows:
        for number in range(count):
            facts, lines = invent(chance)
            printed(lines, chance).save(folder / (name := f"images/{split}-{number}.png"))
            for fact, question in QUESTIONS.items():
                messages = [
                    {"role": "user", "content": f"<image>{question}"},
                    {"role": "assistant", "content": facts[fact]},
                ]
                print(json.dumps({"messages": messages, "images": [name]}), file=rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--train", type=int, default=32, help="receipts to train on")
    parser.add_argument("--eval", type=int, default=12, help="receipts to hold out")
    options = parser.parse_args()
    (options.folder / "images").mkdir(parents=True, exist_ok=True)
    write_split(options.folder, "train", options.train)
    write_split(options.folder, "eval", options.eval)
    print(f"Drew {options.train + options.eval} receipts in {options.folder}.")


if __name__ == "__main__":
    main()
