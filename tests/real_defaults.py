"""The real model learns a user's table with no setting tuned: make test-defaults"""

import csv
import json

from support import tiny
from support.running import AS_A_USER, ROOT, run


def test_a_table_of_classes_is_learned(tmp_path):
    train, held_out = (ROOT / f"examples/data/intents-{part}.csv" for part in ("train", "eval"))
    words = [f"model_name_or_path={tiny.REAL_MODEL}", f"train_dataset_path={train}"]
    words += [f"eval_dataset_path={held_out}", f"output_dir={tmp_path}/out"]
    printed = run("train", *words, **AS_A_USER)

    labels = [row["label"] for row in csv.DictReader(held_out.read_text().splitlines())]
    answers = map(json.loads, (tmp_path / "out/answers-after.jsonl").read_text().splitlines())
    right = sum(a["prediction"] == label for a, label in zip(answers, labels, strict=True))
    assert right >= 0.85 * len(labels)
    assert f"Verdict: The model got better. It gets {right} of 60 held-out rows right" in printed
    assert "Warning" not in printed
