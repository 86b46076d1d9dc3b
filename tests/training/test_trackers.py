"""`report_to`, with the real libraries. The two services are in their offline modes."""

import sys

import numpy as np
import pytest
from support.running import metrics, run, run_all

from erniekit.training.trackers import VisualDL


def test_tensorboard_gets_the_curves_and_visualdl_does_not(cli, config, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from tensorboard.util.tensor_util import make_ndarray

    cli("train", config, "report_to=TensorBoard")
    events = EventAccumulator(str((out := tmp_path / "out") / "tensorboard")).Reload()
    for name in ("loss", "eval_loss"):
        points = [(point.step, make_ndarray(point.tensor_proto)) for point in events.Tensors(name)]
        np.testing.assert_allclose(points, metrics(out, name), rtol=1e-6)
    assert not (out / "visualdl").exists()


@pytest.mark.slow
def test_wandb_and_swanlab_record_a_run_under_one_id(config, tmp_path):
    words = ["train", config, "report_to=wandb,swanlab", "save_steps=4"]
    offline = {"WANDB_MODE": "offline", "SWANLAB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    printed = run_all([words, [*words, "max_steps=8"]], cwd=tmp_path, HOME=str(tmp_path), **offline)
    assert "Warning" not in printed and "Resuming" in printed
    run_id = ((out := tmp_path / "out") / "tracking-id").read_text()
    files = {
        name: sorted(out.glob(f"{name}/**/*run-2*/*{run_id}.{name}"))
        for name in ("wandb", "swanlab")
    }
    assert [len(found) for found in files.values()] == [2, 2]
    for name, [first, last] in files.items():
        for file, (_, loss) in ((first, metrics(out)[2]), (last, metrics(out)[7])):
            spelled = repr(loss).encode() if name == "wandb" else np.float64(loss).tobytes()
            assert spelled in file.read_bytes(), name


@pytest.mark.slow
def test_no_tracker_gets_a_prompt(config, tmp_path):
    words = ["system=Secret", "columns={prompt: 'Secret {q}'}", "chat_template_kwargs={a: Secret}"]
    offline = {"WANDB_MODE": "offline", "SWANLAB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    words += ["report_to=wandb,swanlab", f"logging_dir={tmp_path}/logs"]
    run("train", config, *words, cwd=tmp_path, HOME=str(tmp_path), **offline)
    sent = [file for file in (tmp_path / "logs").rglob("*") if file.is_file()]
    assert {".wandb", ".yaml"} <= {f.suffix for f in sent if b"adam_beta1" in f.read_bytes()}
    # The libraries' own logs stay on this machine.
    assert not [f for f in sent if f.suffix != ".log" and b"Secret" in f.read_bytes()]


def test_a_missing_library_is_refused_before_anything_runs(cli, config, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert "erniekit-readers[wandb]" in cli("train", config, "report_to=wandb", exit_code=2)
    assert "is not one of" in cli("train", config, "report_to=mlflow", exit_code=2)
    cli("train", config, "report_to=none")
    assert not (tmp_path / "out/visualdl").exists()


@pytest.mark.parametrize("method", ["__init__", "add", "close"])
def test_a_failing_tracker_does_not_stop_training(cli, config, tmp_path, monkeypatch, method):
    def failing(*_):
        raise RuntimeError("no answer")

    monkeypatch.setattr(VisualDL, method, failing)
    assert cli("train", config).count("visualdl failed (RuntimeError: no answer)") == 1
    assert (tmp_path / "out/model").is_dir()


def test_overwriting_removes_only_the_earlier_runs_curves(cli, config, tmp_path):
    (theirs := tmp_path / "out/wandb/run").mkdir(parents=True)
    (log := tmp_path / "out/visualdl/mine.log").parent.mkdir()
    log.touch()
    cli("train", config, "report_to=tensorboard", "overwrite_output_dir=true")
    cli("train", config, "overwrite_output_dir=true")
    assert log.exists() and theirs.is_dir() and not (tmp_path / "out/tensorboard").exists()
