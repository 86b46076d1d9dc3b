"""The real SmolVLM against `transformers`, and memory on images: make test-real"""

import json

import pytest
from peer import cases, vision_cases
from support.images import about, draw_files, write_model
from support.rows import write_rows
from support.running import peak_of


@pytest.mark.parametrize("edge", [512, 1024])
def test_the_loss_and_an_answer_equal_transformers(cli, data, tmp_path, edge):
    rows, theirs = vision_cases.real_rows(tmp_path)[edge], cases.golden("real_vision")[str(edge)]
    file = data([about([image], question, answer) for question, answer, image in rows])
    common = [vision_cases.REAL_MODEL, f"max_pixels={edge**2}", "device=cpu"]
    ours = json.loads(cli("eval", *common, f"eval_dataset_path={file}", "--json"))
    assert ours["trained_tokens"] == theirs["tokens"]
    # The images are drawn here, and another release of Pillow may shade their letters otherwise.
    assert ours["eval_loss"] == pytest.approx(theirs["loss"], abs=2e-3)
    question, _, image = rows[-1]
    said = cli("chat", *common, "--image", image, "--prompt", question, "--max-new-tokens", 16)
    assert said.splitlines()[0] == theirs["answer"].strip()


def peak_of_training(folder, family, rows, *settings):
    model = write_model(folder / "model", family)
    given = [
        f"model_name_or_path={model}",
        f"train_dataset_path={write_rows(folder / 'rows.jsonl', rows)}",
    ]
    given += [f"output_dir={folder}/out", "device=cpu", "batch_size=1"]
    return peak_of("train", *given, *settings)


def test_memory_does_not_grow_with_the_number_of_images(tmp_path):
    """Decoded, the 9,000 more would take 1.7 GB."""
    peaks = []
    for count in (1000, 10_000):
        folder = tmp_path / str(count)
        rows = [about([name], "q", "a") for name in draw_files(folder, count, [(256, 256)])]
        peaks.append(peak_of_training(folder, "idefics3", rows, "max_pixels=256"))
    print(peaks)
    assert peaks[1] - peaks[0] < 40 << 20


def test_a_tower_learns_from_a_whole_page_without_holding_its_scores(tmp_path):
    """The page has 11,088 patches. Their scores would take 1 GB for each of the two layers."""
    peaks = []
    for name, size in {"stamp": (32, 32), "page": (352, 504)}.items():
        rows = [about(draw_files(tmp_path / name, 1, [size]), "q", "a")]
        settings = ["fine_tuning=Full", "max_pixels=999999", "max_seq_len=4096"]
        peaks.append(peak_of_training(tmp_path / name, "paddleocr_vl", rows, *settings))
    print(peaks)
    assert 0 < peaks[1] - peaks[0] < 900 << 20
