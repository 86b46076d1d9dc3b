"""`erniekit estimate` beside the peak that real models reach on the CPU: make test-estimates"""

import json

import pytest
from support.running import AS_A_USER, ROOT, peak_of, run


@pytest.mark.parametrize("tuning", ["Full", "LoRA"])
@pytest.mark.parametrize("size", ["135M", "360M"])
def test_the_estimate_is_within_a_fifth_of_the_peak(tmp_path, monkeypatch, size, tuning):
    """The run evaluates, generates, and saves a checkpoint and its result."""
    monkeypatch.chdir(ROOT)
    words = ["configs/sft.yaml", f"model_name_or_path=HuggingFaceTB/SmolLM2-{size}-Instruct"]
    words += [f"fine_tuning={tuning}", "device=cpu", "max_steps=3", "save_steps=2", "batch_size=1"]
    estimate = json.loads(run("estimate", *words, "--json", **AS_A_USER))["peak_bytes"]
    peak = peak_of("train", *words, f"output_dir={tmp_path}/out", **AS_A_USER)
    print(f"{size} {tuning}: {estimate / 2**30:.2f} GiB estimated, {peak / 2**30:.2f} measured")
    assert estimate == pytest.approx(peak, rel=0.2)
