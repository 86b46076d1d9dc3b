"""A user's own table: `text,label` is read as it is, and other names get the likely mapping."""

import csv
import re
import shlex

import pytest
from support.rows import chat, targets

from erniekit import DataError, KTOReader, SFTReader, TextReader


@pytest.mark.parametrize(
    ("label", "answer"),
    [(" spam ", "spam"), (0, "0"), (1, "1"), (False, "false"), ("no", "no"), ("[1]", "[1]")],
)
def test_any_label_is_the_answer(model, label, answer):
    rows = [{"Text": "the cat", "LABEL": label, "id": 7}]
    assert targets(SFTReader(rows, model)) == targets(SFTReader([chat("the cat", answer)], model))


def test_a_table_gives_what_its_mapping_gives(model, tmp_path):
    (file := tmp_path / "a.csv").write_text("Intents\n\nlabel;text\n0;the cat\n1;the dog\n")
    mapped = SFTReader(file, model, columns={"prompt": "text", "completion": "label"})
    assert targets(SFTReader(file, model)) == targets(mapped) and len(targets(mapped)) == 4


@pytest.mark.parametrize(("label", "problem"), [(" ", "is empty"), (None, "is empty")])
def test_a_row_without_its_label_is_faulty(model, label, problem):
    with pytest.raises(DataError, match=f":2: 'label' {problem}"):
        SFTReader([{"text": "a", "label": "b"}, {"text": "a", "label": label}], model)


def test_other_stages_keep_their_meaning_of_label(model):
    rows = [{"text": "the cat", "label": 0}]
    assert targets(TextReader(rows, model)) == targets(TextReader([{"text": "the cat"}], model))
    with pytest.raises(DataError, match="For a classifier, set stage: SFT"):
        KTOReader(rows, model)
    judged = [rows[0] | {"reply": "a"}]
    assert targets(KTOReader(judged, model, columns={"prompt": "text", "completion": "reply"}))


@pytest.mark.parametrize(
    ("header", "given", "prompt", "answer"),
    [
        ("text,category", "", "text", "category"),
        ("id,Sentiment,ReviewText,created_at", "", "ReviewText", "Sentiment"),
        ("question,label", "", "question", "label"),
        ("Customer message,Our reply", "", "Customer message", "Our reply"),
        ("answer_text,question_text", "", "question_text", "answer_text"),
        ("text,answer", "", "text", "answer"),
        ("title,text,topic", "", "text", "topic"),
        ("Betreff,Abteilung", "", "Betreff", "Abteilung"),
        ("类别,文本", "", "文本", "类别"),
        ("text,queue", "columns=completion:queue", "text", "queue"),
    ],
)
def test_the_offered_mapping_is_the_likely_one_and_works(
    cli, model, tmp_path, header, given, prompt, answer
):
    names = header.split(",")
    with (file := tmp_path / "a.csv").open("w", encoding="utf-8") as table:
        csv.writer(table).writerows([names, *([f"{n} {k}" for n in names] for k in range(3))])
    printed = cli("check", file, "--tokenizer", model, *given.split(), exit_code=1)
    assert "PT" not in printed and ("check the order" in printed) == (prompt == "Betreff")
    [offered] = shlex.split(re.search(r"as in (.?columns=.*?)\.", printed)[1])
    assert offered == f"columns=prompt:{prompt},completion:{answer}"
    assert f"⟦{answer} 0<|im_end|>⟧" in cli("preview", file, "--tokenizer", model, offered)


def test_only_text_without_any_answer_is_sent_to_pre_training(model):
    with pytest.raises(DataError, match="stage: PT"):
        SFTReader([{"id": 1, "text": "the cat", "url": "a", "timestamp": "b"}], model)


def test_a_classifier_predicts_rows_that_have_no_label(cli, model, tmp_path, prompts):
    for name, text in {"a": "text,label\nthe cat,0\n", "b": "id,text\n1,the cat\n"}.items():
        (file := tmp_path / f"{name}.csv").write_text(text)
        cli("predict", model, file, "-o", tmp_path / f"{name}.jsonl", "--max-new-tokens", 1)
    assert prompts[0] == prompts[1]
    assert '"reference": "0"' in (tmp_path / "a.jsonl").read_text()
