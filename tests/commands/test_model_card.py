"""An export's model card, read by the hub's own library."""

import shutil

from huggingface_hub import ModelCard
from support.running import metrics


def test_the_card_gives_the_base_data_settings_and_metrics_and_no_path(
    cli, config, model, tmp_path
):
    system = "Be | brief.\n```\n<script>"
    words = ["fine_tuning=LoRA", "lora_rank=3", f"system={system}", "save_steps=4", "eval_steps=4"]
    cli("train", config, *words)
    cli("export", out := tmp_path / "out", "--include-prompts")
    card = ModelCard.load(out / "export/README.md")
    before, middle, after = (loss for _, loss in metrics(out, "eval_loss"))
    assert card.data.tags == ["erniekit"] and str(tmp_path.parent) not in card.content
    for part in (
        f"Tuned from `{model.name}`",
        "| `train.jsonl` | `40` |",
        "| `lora_rank` | `3` |",
        f"| `loss` | `{before:.4f}` | `{after:.4f}` |",
        f"````text\n{system}\n````",
    ):
        assert part in card.text
    cli("export", out / "checkpoint-4")
    assert f"`{before:.4f}` | `{middle:.4f}`" in (out / "export-checkpoint-4/README.md").read_text()


def test_an_adapter_away_from_its_run_claims_no_metrics(cli, config, tmp_path):
    cli("train", config, "fine_tuning=LoRA")
    moved = shutil.copytree(tmp_path / "out/adapter", tmp_path / "out/another")
    cli("export", moved, "-o", tmp_path / "merged")
    text = (tmp_path / "merged/README.md").read_text()
    assert "there are no metrics" in text and "## Data" not in text
