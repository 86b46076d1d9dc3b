"""KTO: how rows with a desirable or undesirable label are read, laid out and trained on."""

import json

import pytest
from support import images
from support.rows import chat, random_judged, random_pairs, trained_texts
from support.running import metrics

from erniekit import DataError, KTOReader
from erniekit.data.batching.loader import Position
from erniekit.losses.kto import mismatched_forest

ROW = {"prompt": "q", "completion": "a"}


def labelled_answers(reader, tokenizer):
    """Each row's trained text, and its side."""
    found = []
    for batch in reader:
        rows, sides, labels = (batch[key].numpy() for key in ("row_ids", "side_ids", "labels"))
        assert ((rows >= 0) == (labels != -100)).all()
        for row in range(rows.max() + 1):
            [side] = set(sides[rows == row].tolist())
            found.append((tokenizer.decode(labels[rows == row].tolist()), side))
    return sorted(found)


@pytest.mark.parametrize(
    ("good", "bad"),
    [(True, False), (1, 0), ("TRUE", " False"), ("yes", "no"), ("👍", "👎"), (1, -1), ([1], [0])],
)
@pytest.mark.parametrize("name", ["label", "KTO_tag"])
def test_a_label_has_many_spellings(model, tokenizer, data, name, good, bad):
    rows = data([ROW | {name: good}, {"instruction": "q", "output": "b", name: bad}])
    assert labelled_answers(KTOReader(rows, model), tokenizer) == [("a", 0), ("b", 1)]


def test_columns_maps_a_tables_own_names(model, tokenizer, tmp_path):
    (file := tmp_path / "votes.csv").write_text("Ask;Said;Vote\nq;a;Up\n\nq;b;down\n")
    reader = KTOReader(
        file, model, columns={"prompt": "Ask", "completion": "Said", "label": "Vote"}
    )
    assert labelled_answers(reader, tokenizer) == [("a", 0), ("b", 1)]


@pytest.mark.parametrize(
    "row",
    [
        chat("q", "early", "r", "late"),
        {"src": ["q", "r"], "tgt": ["early", "late"]},
        {"instruction": "r", "output": "late", "history": [["q", "early"]]},
    ],
)
def test_the_label_is_on_the_last_answer(model, tokenizer, data, row):
    reader = KTOReader(data([row | {"label": False}]), model)
    assert trained_texts(reader, tokenizer) == ["late<|im_end|>"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (ROW, "does not say whether its answer is good"),
        (ROW | {"label": ""}, "does not say whether its answer is good"),
        (ROW | {"label": "so-so"}, "Give true if the last answer is good"),
        (ROW | {"label": 0.5}, "Give true if the last answer is good"),
        (ROW | {"label": True, "kto_tag": False}, "disagree"),
        (ROW | {"label": True, "Label": False}, "differ"),
        (random_pairs(1)[0], "Set stage: DPO"),
    ],
)
def test_a_row_without_a_clear_label_is_a_fault(model, data, row, message):
    with pytest.raises(DataError, match=f":2: .*{message}"):
        KTOReader(data([ROW | {"label": True}, row]), model)


@pytest.mark.parametrize("options", [{}, {"packing": False}, {"seed": 3, "batch_size": 2}])
def test_each_prompt_gets_one_mismatched_answer_in_any_layout_and_order(
    model, tokenizer, data, options
):
    def mismatched_pairs(rows, **options):
        loader = KTOReader(data(rows), model, max_seq_len=128, **options)._loader
        found = set()
        for forest in map(mismatched_forest, loader.batches(Position())):
            for piece in range(forest.piece_ids.max() + 1):
                packs, places = (forest.piece_ids == piece).nonzero()
                seen = [
                    n for n in range(places[0] + 1) if forest.visible_until[packs[0], n] > places[0]
                ]
                texts = forest.input_ids[packs[0], seen], forest.labels[packs, places]
                found.add(tuple(tokenizer.decode(text.tolist()) for text in texts))
        return found

    rows = random_judged(20)
    found = mismatched_pairs(rows, **options)
    original = {(f"user\n{row['prompt']}\nassistant\n", row["completion"]) for row in rows}
    assert found == mismatched_pairs(rows[::-1]) and not found & original
    for side in (0, 1):
        assert sorted(pair[side] for pair in found) == sorted(pair[side] for pair in original)


def test_undesirable_answers_are_not_scored_and_no_step_needs_both_kinds(
    cli, config, data, tmp_path
):
    rows, bad = data(random_judged(6)), data([ROW | {"label": False}])
    words = [config, "stage=KTO", f"train_dataset_path={rows}", f"eval_dataset_path={bad},{rows}"]
    words += ["samples_per_step=1", "eval_metrics=exact_match", "max_new_tokens=2"]
    assert ", bad (" in cli("preview", *words)
    cli("train", *words)
    cli("train", *words, "logging_steps=6", f"output_dir={tmp_path}/means")
    rejected = [value for _, value in metrics(tmp_path / "out", "reward_rejected")]
    assert len(rejected) == 2 and metrics(tmp_path / "out", "answers")[-1][1] == 4
    assert metrics(tmp_path / "means", "reward_rejected") == [(6, pytest.approx(sum(rejected) / 2))]
    cli("predict", tmp_path / "out", rows, "-o", tmp_path / "answers.jsonl")
    answers = map(json.loads, (tmp_path / "answers.jsonl").read_text().splitlines())
    assert all(("exact_match" in str(answer)) == answer["label"] for answer in answers)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["smolvlm", "qwen3_vl"])
def test_packing_does_not_change_the_loss_on_images(cli, config, data, tmp_path, family):
    rows = data([row | {"label": n % 2} for n, row in enumerate(images.mixed_rows(tmp_path))])
    words = [
        config,
        "stage=KTO",
        f"model_name_or_path={images.write_model(tmp_path / 'm', family)}",
    ]
    words += [f"train_dataset_path={rows}", "do_eval=false", "max_steps=3", "global_batch_size=11"]
    cli("train", *words, "max_seq_len=400")
    cli("train", *words, "max_seq_len=400", "packing=false", f"output_dir={tmp_path}/apart")
    for key in ("loss", "reward_margin"):
        packed, apart = (dict(metrics(tmp_path / name, key)) for name in ("out", "apart"))
        assert packed == pytest.approx(apart, abs=1e-3) and packed[3] != packed[1]


def test_the_best_step_needs_its_metric(cli, config, data):
    rows = data([ROW | {"label": True}])
    words = [config, "stage=KTO", f"train_dataset_path={rows}", f"eval_dataset_path={rows}"]
    words += ["metric_for_best_model=reward_margin", "eval_steps=1"]
    assert "give no reward_margin" in cli("train", *words, exit_code=2)
