import gc
import os
import shutil
import signal
from collections import Counter

import pytest
from support import images, plug_in, rows, tiny
from support.pupil import teach
from support.running import write_config

from erniekit.cli.main import main
from erniekit.device import import_paddle
from erniekit.distributed import build_once
from erniekit.utils import cpu

# The suite runs a process on each core.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# `auto` is then float32 on every machine. The fixture `bfloat16` emulates that type.
os.environ.setdefault("ONEDNN_MAX_CPU_ISA", "AVX512_CORE_VNNI")
import_paddle()
# No test cuts the power, and waiting for the disk takes a tenth of the data tests' time.
os.fsync = lambda descriptor: None
# Under `nohup`, child processes would ignore the SIGHUP that tests send them. A handler is not
# inherited, and protects the suite itself just as well.
if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    cases = Counter()
    for item in items:
        cases[item.function] += 1
        quick = item.get_closest_marker("quick_cases")
        # The plug-in device must be compiled, and runs only in processes of its own.
        if "sim" in item.fixturenames or (quick and cases[item.function] > quick.args[0]):
            item.add_marker(pytest.mark.slow)


@pytest.fixture
def compiled_kernels(monkeypatch):
    """The CPU's compiled kernels, also for what a processor may leave to oneDNN."""
    from erniekit.ops.cpu import compiled

    if not (shutil.which("gcc") and cpu.has_instructions(cpu.AVX2)):
        pytest.skip("They need GCC and AVX2.")
    assert compiled.library(), "They are not built from these sources. `make test` builds them."
    monkeypatch.setattr(compiled, "AVX512", -1)


@pytest.fixture(params=["compiled", "oneDNN"])
def cpu_ops(request, monkeypatch):
    """Each back end that a CPU with AVX2 may get, with a compiler and without."""
    from erniekit.ops.cpu import backend, compiled

    if request.param == "compiled":
        request.getfixturevalue("compiled_kernels")
        return backend.CompiledOps
    monkeypatch.setattr(compiled, "library", lambda: None)
    return backend.OneDnnOps


@pytest.fixture
def bfloat16(monkeypatch):
    from support.bfloat16 import emulate  # It imports Paddle.

    if not cpu.has_instructions(cpu.AVX2):
        pytest.skip("Without AVX2, oneDNN is not used.")
    emulate(monkeypatch.setattr)


@pytest.fixture(autouse=True)
def quick_collections():
    """A run ends with a collection, which would spend seconds on what earlier tests imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ERNIEKIT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def tokenizer(model):
    return tiny.load_tokenizer(model)


@pytest.fixture
def data(tmp_path):
    """Writes rows to a new file, and returns its path."""

    def write(content, name=None):
        name = name or f"rows{len(list(tmp_path.glob('rows*')))}.jsonl"
        return rows.write_rows(tmp_path / name, content)

    return write


@pytest.fixture
def config(tmp_path, model, data):
    """A short run of full tuning, which writes to `out`."""
    return write_config(
        tmp_path / "run.yaml",
        model_name_or_path=model,
        fine_tuning="Full",
        train_dataset_path=data(rows.random_chats(40), "train.jsonl"),
        eval_dataset_path=data(rows.random_chats(5, seed=1), "eval.jsonl"),
        max_seq_len=160,
        learning_rate=3e-3,
        max_steps=6,
        # Generating takes longer than these steps, so a test that needs answers asks for them.
        eval_metrics="none",
        max_new_tokens=4,
        device="cpu",
        output_dir=tmp_path / "out",
    )


@pytest.fixture
def prompt_config(tmp_path, model, data):
    """A short run on prompts, for `stage=GRPO` or `stage=Distill`, which writes to `out`."""
    return write_config(
        tmp_path / "prompts.yaml",
        model_name_or_path=model,
        fine_tuning="Full",
        train_dataset_path=data(rows.random_prompts(12), "prompts.jsonl"),
        eval_dataset_path=data(rows.random_prompts(6, seed=1), "held-out.jsonl"),
        max_seq_len=160,
        max_completion_length=5,
        samples_per_step=3,
        learning_rate=3e-3,
        max_steps=4,
        report_to="none",
        device="cpu",
        output_dir=tmp_path / "out",
    )


@pytest.fixture(scope="session")
def vision_models(tmp_path_factory):
    """A tiny vision model of each kind."""
    folder = tmp_path_factory.mktemp("seeing")
    return {family: images.write_model(folder / family, family) for family in images.KINDS}


@pytest.fixture
def qwen(vision_models):
    return vision_models["qwen3_vl"]


@pytest.fixture
def run_config(tmp_path, qwen):
    """A short run on mixed rows, which writes to `out`."""
    rows = images.write_mixed(tmp_path)
    return write_config(
        tmp_path / "vision.yaml",
        model_name_or_path=qwen,
        train_dataset_path=rows,
        eval_dataset_path=rows,
        max_seq_len=130,
        learning_rate=3e-3,
        max_steps=6,
        max_new_tokens=4,
        device="cpu",
        output_dir=tmp_path / "out",
    )


@pytest.fixture(scope="session")
def ernie(tmp_path_factory):
    from peer import moe_cases

    return moe_cases.write_ernie(tmp_path_factory.mktemp("mixtures") / "ernie")


@pytest.fixture
def cli(capsys):
    """Runs the command line in this process, and returns all that it printed."""

    def run(*words, exit_code=0):
        capsys.readouterr()
        code = main([str(word) for word in words])
        printed = capsys.readouterr()
        assert code == exit_code, printed.out + printed.err
        return printed.out if "--json" in words else printed.out + printed.err

    return run


@pytest.fixture(scope="session")
def sim(tmp_path_factory):
    """The environment in which Paddle has the plug-in devices sim:0 and sim:1."""
    folder = _built_once(tmp_path_factory, "sim", plug_in.build)
    return {"CUSTOM_DEVICE_ROOT": str(folder), "FLAGS_use_stride_kernel": "0"}


@pytest.fixture(scope="session")
def pupil(tmp_path_factory):
    """The folder of a run whose answers support/pupil.py lists."""
    return _built_once(tmp_path_factory, "pupil", teach) / "run"


@pytest.fixture
def prompts(monkeypatch):
    """The ids of each prompt that a model in this process is given."""
    from erniekit.inference.scheduler import Scheduler

    seen, add = [], Scheduler.add
    monkeypatch.setattr(
        Scheduler, "add", lambda own, row: seen.append(row.ids.tolist()) or add(own, row)
    )
    return seen


def _built_once(tmp_path_factory, name, build):
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / name
    build_once(folder, build)
    return folder
