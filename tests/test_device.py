import os
import re
import sys
from types import SimpleNamespace

import numpy as np
import paddle
import pytest
from support import tiny
from support.rows import chat
from support.running import ROOT, assert_same_curve, run

from erniekit import DeviceError, SFTReader, load_config
from erniekit import device as devices
from erniekit.checkpoint.loading import choose_ops
from erniekit.config.runtime import Runtime
from erniekit.diagnostics.kernel_log import LOGGING, parse_kernel_calls
from erniekit.ops import fused as kernels
from erniekit.ops.cpu import compiled
from erniekit.ops.cpu.backend import OneDnnOps
from erniekit.ops.cpu.decode_graph import DecodeGraph
from erniekit.ops.kv_attention import KVTables


@pytest.mark.parametrize("device", ["xpu", "gpu", "gpu:1", "npu"])
@pytest.mark.parametrize("split", ["train", "eval"])
def test_both_readers_take_the_device_to_paddle(config, monkeypatch, device, split):
    asked = []
    monkeypatch.setattr(paddle, "set_device", lambda name: asked.append(name) or paddle.CPUPlace())
    SFTReader.from_config(load_config(config, [f"device={device}"]), split)
    assert asked == [device]


@pytest.mark.parametrize(
    ("device", "package"),
    [("xpu", "paddlepaddle-xpu"), ("gpu:0", "paddlepaddle-gpu"), ("npu", "PaddleCustomDevice")],
)
def test_a_missing_device_is_refused_before_any_work(cli, config, cache, device, package):
    printed = cli("train", config, "--device", device, "model_name_or_path=no/such", exit_code=2)
    assert "Devices here: cpu." in printed and package in printed
    assert not cache.exists() and not (config.parent / "out").exists()


def test_a_reader_names_its_device(model, data):
    reader = SFTReader(data([chat("a", "b")]), model)
    assert reader.device == "cpu" and reader.place.is_cpu_place()
    with pytest.raises(DeviceError, match="not a device name"):
        SFTReader("unread.jsonl", model, device=0)


def test_without_paddle_the_three_packages_are_named(cli, config, monkeypatch):
    monkeypatch.setitem(sys.modules, "paddle", None)
    printed = cli("train", config, exit_code=2)
    assert all(f"paddlepaddle{kind} " in printed for kind in ("", "-gpu", "-xpu"))


def test_one_place_sets_the_device():
    calls = {p.name: p.read_text().count(".set_device(") for p in ROOT.glob("erniekit/**/*.py")}
    assert {name: count for name, count in calls.items() if count} == {"device.py": 1}


def test_the_import_is_light_and_users_threads_win():
    program = (
        "import os, sys; before = dict(os.environ); import erniekit\n"
        "assert dict(os.environ) == before and 'paddle' not in sys.modules\n"
        "erniekit.device.import_paddle(); print(os.environ['OMP_NUM_THREADS'])"
    )
    assert run("-c", program, command=[sys.executable], OMP_NUM_THREADS="3") == "3\n"


WATCHED_TRAINING = """
import sys
from erniekit.device import import_paddle
import_paddle()
from erniekit.cli.main import main
from erniekit.models.decoder import Decoder
from erniekit.models.layers import is_member

forward, places = Decoder.hidden_states, set()
def watched(self, batch):
    weights = [weight for weight in self.parameters() if not is_member(weight)]
    tensors = [batch.ids, batch.positions, batch.labels, *weights]
    places.update((self.training, str(tensor.place)) for tensor in tensors)
    return forward(self, batch)
Decoder.hidden_states = watched
assert main(sys.argv[1:]) == 0
print(sorted(places))
"""


def test_training_on_a_plug_in_accelerator_equals_the_cpu(cli, config, sim, tmp_path):
    cli("train", config)
    words = ["train", config, "--device", "sim:1", f"output_dir={tmp_path}/sim", "save_steps=3"]
    printed = run("-c", WATCHED_TRAINING, *words, command=[sys.executable], **sim)
    assert "[(False, 'Place(sim:1)'), (True, 'Place(sim:1)')]" in printed
    assert_same_curve(tmp_path / "out", tmp_path / "sim")
    assert_same_curve(tmp_path / "out", tmp_path / "sim", "eval_loss")


def test_a_missing_accelerator_lists_the_others(config, sim):
    printed = run("train", config, "--device", "sim:2", exit_code=2, **sim)
    assert "Devices here: cpu, sim:0, sim:1." in printed


def test_launcher_ranks_get_their_own_accelerators(config, sim, tmp_path):
    (tmp_path / "rank.py").write_text(
        "import os, pathlib, sys, erniekit\n"
        "places = {str(next(iter(erniekit.SFTReader.from_config(erniekit.load_config("
        "sys.argv[1], {'device': name}))))['labels'].place) for name in ('auto', 'sim')}\n"
        "pathlib.Path('place' + os.environ['PADDLE_TRAINER_ID']).write_text(''.join(places))\n"
    )
    launcher = [sys.executable, "-m", "paddle.distributed.launch", "--host", "127.0.0.1"]
    run("--nproc_per_node", 2, "rank.py", config, command=launcher, cwd=tmp_path, **sim)
    places = [(tmp_path / f"place{rank}").read_text() for rank in (0, 1)]
    assert places == ["Place(sim:0)", "Place(sim:1)"]


def test_doctor_reports_each_precision_of_an_accelerator(sim):
    lacking = "swiglu_grad,fused_rms_norm_ext"
    printed = run("doctor", "--device", "sim:1", SIM_BFLOAT16="1", SIM_WITHOUT=lacking, **sim)
    head, *reports = printed.split("\n\n")
    assert "Devices: cpu, sim:0, sim:1" in head
    ways = {"float32": "dense", **dict.fromkeys(("float16", "bfloat16"), "flashmask_attention_v2")}
    for report, (dtype, attention) in zip(reports, ways.items(), strict=True):
        assert f"sim:1 in {dtype}, attention by {attention}: agrees with the CPU" in report
        checks, fallbacks = report.split("fall back to the CPU")
        for pattern in (
            r"generation +\d",
            "rms_norm .* rms_norm",
            "swiglu .* reference",
            r"\d tokens/s",
        ):
            assert re.search(pattern, checks)
        assert "cross_entropy_with_softmax_grad" in fallbacks and "matmul" not in fallbacks
    for kernel in (
        "batched_gemm",
        "flash_attn_unpadded",
        "w_downcast",
        "only_linear",
        "fused_adam",
    ):
        assert f"{kernel}\n" in checks


@pytest.mark.parametrize(
    "fault",
    [
        (KVTables, "table_rows", lambda _, slots: np.stack([slots] * 2)),
        (DecodeGraph, "rotate", lambda _, query, key: (query, key)),
    ],
)
def test_doctor_sees_a_fault_that_only_generation_has(cli, monkeypatch, fault):
    monkeypatch.setattr(*fault)
    assert "operations in generation\n" in cli("doctor", exit_code=1)


def test_an_operation_can_do_without_its_fused_kernel(config, sim, tmp_path):
    words = ["train", config, "device=sim", "max_steps=1", "do_eval=false", "compute_type=fp16"]
    log = run(*words, "reference_ops=RoPE,attention,rms_norm,adamw", **sim, **LOGGING)
    fused = {
        c.kernel for c in parse_kernel_calls(log) if re.search("fused|flash|norm$|glu", c.kernel)
    }
    assert fused == {"swiglu", "swiglu_grad", "squared_l2_norm"}


@pytest.mark.parametrize(("vocabulary", "is_fused"), [(324, True), (322, False)])
def test_the_fused_head_needs_a_vocabulary_in_fours(config, sim, tmp_path, vocabulary, is_fused):
    model = tiny.write_model(tmp_path / "sized", vocabulary=vocabulary)
    words = ["train", config, "device=sim", "max_steps=1", "do_eval=false", "compute_type=bf16"]
    log = run(*words, f"model_name_or_path={model}", SIM_BFLOAT16="1", **sim, **LOGGING)
    assert any("w_downcast" in call.kernel for call in parse_kernel_calls(log)) == is_fused


@pytest.mark.parametrize("version", ["2.6.2", "3.1.1", "3.0.0-rc1"])
def test_an_old_paddle_is_refused_before_any_download(cli, config, monkeypatch, version):
    monkeypatch.setattr(paddle, "__version__", version)
    for verb in ("train", "eval", "chat"):
        printed = cli(verb, config, "model_name_or_path=no/such", exit_code=2)
        assert "3.2 or later" in printed and "stable/xpu-p800" in printed


def test_xpu_gets_baidus_variables_unless_the_user_set_them(monkeypatch):
    users = {
        "XPU_PADDLE_FC_LOCAL_INT16": "",
        "XPU_PADDLE_L3_SIZE": "7",
        "FLAGS_use_stride_kernel": "1",
    }
    monkeypatch.setattr(os, "environ", dict(users))
    monkeypatch.setattr(devices, "_removed_variables", {})
    monkeypatch.setattr(devices, "select_device", lambda _: None)
    monkeypatch.setattr(paddle, "is_compiled_with_xpu", lambda: True)
    for _ in range(2):
        devices.prepare_device("xpu")
    assert "XPU_PADDLE_FC_LOCAL_INT16" not in os.environ
    added = {"XPU_AUTO_BF16_TF32": "1", "XPU_AUTO_BF16_TF32_RADIO": "10"}
    assert devices.original_environment() == users | added | {"XPUAPI_DEFAULT_SIZE": "2205258752"}


@pytest.mark.parametrize(("device", "flags"), [("cpu", []), ("gpu:0", [False])])
def test_an_accelerator_makes_no_strided_views(monkeypatch, device, flags):
    given = []
    monkeypatch.delenv("FLAGS_use_stride_kernel", raising=False)
    monkeypatch.setattr(devices, "select_device", lambda _: None)
    monkeypatch.setattr(paddle, "set_flags", given.append)
    monkeypatch.setattr(paddle, "get_device", lambda: device)
    devices.prepare_device("auto")
    assert [change["FLAGS_use_stride_kernel"] for change in given] == flags


def test_xpus_own_list_decides_over_what_the_build_registers(monkeypatch):
    types = paddle.base.core.VarDesc.VarType
    keys = [f"(XPU, Undefined(AnyLayout), {dtype})" for dtype in ("float16", "bfloat16")]
    core = SimpleNamespace(
        get_xpu_device_version=lambda index: index,
        get_xpu_device_op_support_types=lambda _, index: [types.FP16, types.BF16][: index + 1],
    )
    monkeypatch.setattr(kernels, "_core", core)
    monkeypatch.setattr(kernels, "_registered", lambda: {"swiglu": keys})
    found = [
        kernels.has_kernels(name, ["swiglu"], "bfloat16") for name in ("xpu:0", "xpu:1", "gpu:0")
    ]
    assert found == [False, True, False] and kernels.has_kernels("xpu:0", ["swiglu"], "float16")


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    ("operation", "spoil"),
    [
        (
            "attention",
            lambda right, ops, layout: right(
                ops, layout._replace(visible_until=np.minimum(layout.visible_until + 30, 256))
            ),
        ),
        ("rope", lambda right, ops, cos, sin, **options: right(ops, cos, -sin, **options)),
        ("swiglu", lambda right, ops, gate, up: right(ops, up, gate)),
        ("rms_norm", lambda right, ops, hidden, weight, _: right(ops, hidden, weight, 0.1)),
        ("label_scores", lambda right, ops, x, head, labels: right(ops, x * 2, head, labels)),
    ],
)
def test_doctor_names_a_wrong_operation(cli, monkeypatch, operation, spoil):
    ops = type(choose_ops(Runtime(device="cpu")))
    right = getattr(ops, operation)
    monkeypatch.setattr(ops, operation, lambda *given, **more: spoil(right, *given, **more))
    also = ", experts" * (operation == "swiglu")  # They use it.
    assert re.search(
        f"DISAGREES.* in (loss, )?gradients, (generation, )?{operation}{also}\n",
        cli("doctor", exit_code=1),
    )


def test_doctor_says_whether_the_compiled_kernels_are_missing(cli, cpu_ops):
    printed = cli("doctor")
    assert "agrees with the reference operations" in printed
    assert ("Install gcc" in printed) == (not compiled.library())


def test_doctor_names_a_wrong_gradient_of_the_experts(cli, monkeypatch):
    monkeypatch.setattr(OneDnnOps, "swiglu_derivatives", lambda _, gate, up: (up, gate))
    assert re.search("DISAGREES.* in experts\n", cli("doctor", exit_code=1))


@pytest.mark.parametrize("limit", ["RLIMIT_AS", "RLIMIT_DATA"])
def test_huge_pages_take_none_of_a_limit(limit):
    program = (
        "import mmap, resource; from erniekit.utils import cpu, process\n"
        "half = process.host_memory_limit(1) // 2\n"
        f"resource.setrlimit(resource.{limit}, (half * 3 // 2,) * 2)\n"
        "with cpu.freed_memory_kept(for_long=True): mmap.mmap(-1, half, mmap.MAP_PRIVATE)"
    )
    run("-c", program, command=[sys.executable])
