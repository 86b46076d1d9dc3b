"""Each hub through its own library, against a server on loopback."""

import json
import shutil
import sys

import numpy as np
import pytest
from peer.cases import with_tokenizer
from safetensors.numpy import save_file
from support import tiny
from support.hubs import NAME, Hubs
from support.running import assert_same_run, free_port, rewind, run, run_all

from erniekit import Config, ConfigError, FinetuningArguments, ModelArguments, registry

FETCH = """
import sys
from erniekit import ErnieKitError, hub

for name in sys.argv[1:]:
    try:
        print("got", sorted(file.name for file in hub.weight_files(hub.model_folder(name))))
    except ErnieKitError as error:
        print(error)
"""


@pytest.fixture
def hubs(model, tmp_path):
    older = tiny.write_model(tmp_path / "older", seed=1)
    server = Hubs({None: model, "v1": older, "shards": with_tokenizer("qwen2", tmp_path / "q")})
    yield server
    server.shutdown()
    server.server_close()


def fetch(hubs, tmp_path, *names, **changes):
    environment = hubs.environment(tmp_path) | changes
    return run("-c", FETCH, *names, command=[sys.executable], **environment)


@pytest.mark.slow
@pytest.mark.parametrize("hub", registry.HUBS)
def test_a_pinned_model_is_tuned_and_its_adapter_finds_it_again(cli, config, hubs, tmp_path, hub):
    cli("train", config, "fine_tuning=LoRA", f"model_name_or_path={tmp_path}/older")
    out, environment = tmp_path / "fetched", hubs.environment(tmp_path)
    words = [config, "fine_tuning=LoRA", f"model_name_or_path={NAME}", f"download_hub={hub}"]
    pinned = [*words, "revision=v1", f"output_dir={out}"]
    chat = ["chat", out / "adapter", "--prompt", "q", "--max-new-tokens", "1"]
    # The default revision is in the cache first. An adapter refuses any base but its own.
    run_all([["eval", *words, "output_dir=none"], ["train", *pinned]], cwd=tmp_path, **environment)
    assert_same_run(tmp_path / "out", out)
    description = json.loads((out / "adapter/adapter_config.json").read_text())
    assert (description["base_model_name_or_path"], description["revision"]) == (NAME, "v1")

    hubs.requests.clear()
    run_all([chat, ["eval", *pinned]], cwd=tmp_path, **environment)
    assert not hubs.requests


@pytest.mark.parametrize("hub", registry.HUBS)
@pytest.mark.slow
def test_a_wrong_name_is_told_from_a_failing_hub(hubs, tmp_path, hub):
    printed = fetch(hubs, tmp_path, f"{hub}:acme/other", f"{hub}:{NAME}@v9")
    assert printed.count("Check the spelling") == 2 and printed.count("and the revision") == 1

    name = f"{hub}:{NAME}@shards"
    listing, shard = "/api/models|/repo/files|contents/config", "00002"
    for faults in ({listing: 503}, {shard: 429 if hub == "aistudio" else 501}):
        hubs.faults = faults
        printed = fetch(hubs, tmp_path, name)
        assert "Try again later" in printed and "spelling" not in printed, printed
    hubs.faults = {}
    assert fetch(hubs, tmp_path, name).splitlines()[-1].count(".safetensors") == 3


def test_a_download_that_breaks_off_is_not_taken_for_the_file(hubs, model, tmp_path):
    hubs.faults = {"media/model.safetensors": "cut"}
    assert "could not be fetched" in fetch(hubs, tmp_path, f"aistudio:{NAME}")
    hubs.faults = {}
    assert "got ['model.safetensors']" in fetch(hubs, tmp_path, f"aistudio:{NAME}")
    [file] = tmp_path.glob("AISTUDIO_CACHE_HOME/**/model.safetensors")
    assert file.read_bytes() == (model / "model.safetensors").read_bytes()


def test_a_cached_model_is_found_without_the_files_that_it_does_not_need(hubs, tmp_path):
    """Newer releases of the library keep this listing. `make wheel-check` installs the newest."""
    assert "got ['model.safetensors']" in fetch(hubs, tmp_path, NAME)
    [snapshot] = tmp_path.glob("HF_HUB_CACHE/*/snapshots/*")
    listing = {"format_version": 1, "files": {"README.md": {"size": 1, "blob_id": "0" * 40}}}
    (trees := snapshot.parents[1] / "trees").mkdir(exist_ok=True)
    (trees / f"{snapshot.name}.json").write_text(json.dumps(listing))
    assert "got ['model.safetensors']" in fetch(hubs, tmp_path, NAME, HF_HUB_OFFLINE="1")


def test_an_unreachable_hub_gets_the_other_hubs_and_a_mirror_named(hubs, tmp_path):
    printed = fetch(hubs, tmp_path, NAME, HF_ENDPOINT=f"http://127.0.0.1:{free_port()}")
    assert "download_hub to modelscope or aistudio" in printed and "HF_ENDPOINT" in printed


def test_a_folder_wins_over_any_hub(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = ModelArguments(model_name_or_path=NAME, download_hub="ModelScope", revision="v1")
    assert settings.base == f"modelscope:{NAME}@v1"
    shutil.copytree(model, NAME)
    assert settings.base == NAME


def test_a_teacher_and_a_reward_model_come_from_the_chosen_hub(model):
    unchanged = ("exact_match", "my/rewards.py:score", str(model), len)
    args = Config(
        model=ModelArguments(model_name_or_path=NAME, download_hub="modelscope", revision="v1"),
        finetuning=FinetuningArguments(
            teacher_model_name_or_path="org/large", reward_funcs=("org/judge@v2", *unchanged)
        ),
    ).finetuning
    assert args.teacher_model_name_or_path == "modelscope:org/large"
    assert args.reward_funcs == ("modelscope:org/judge@v2", *unchanged)


def test_a_revision_cannot_leave_the_cache():
    with pytest.raises(ConfigError, match="revision"):
        ModelArguments(model_name_or_path=NAME, revision="../../x")


@pytest.mark.parametrize("hub", registry.HUBS)
@pytest.mark.slow
def test_training_continues_from_an_adapter_on_a_hub(cli, config, hubs, tmp_path, hub):
    words = ["train", config, "fine_tuning=LoRA", "max_steps=2", "new_special_tokens=cat"]
    cli(*words, f"output_dir={tmp_path}/first")
    cli(*words[:-1], f"adapter_name_or_path={tmp_path}/first")
    hubs.revisions["tuned"] = tmp_path / "first/adapter"
    from_hub = [f"adapter_name_or_path={NAME}@tuned", f"download_hub={hub}", "output_dir=fetched"]
    run(*words[:-1], *from_hub, cwd=tmp_path, **hubs.environment(tmp_path))
    assert_same_run(tmp_path / "out", tmp_path / "fetched")


@pytest.mark.slow
@pytest.mark.parametrize("hub", registry.HUBS)
def test_training_continues_from_paddlenlps_adapter_on_a_hub(cli, config, hubs, tmp_path, hub):
    (folder := tmp_path / "lora").mkdir()
    layer, shard = "llama.layers.0.self_attn.o_proj", "peft_model-00001-of-00001.safetensors"
    shapes = {f"{layer}.lora_A": (32, 8), f"{layer}.lora_B": (8, 32)}
    save_file({key: np.full(shape, 0.1, "f4") for key, shape in shapes.items()}, folder / shard)
    index = {"weight_map": dict.fromkeys(shapes, shard)}
    (folder / "peft_model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "lora_config.json").write_text("{}")
    words = ["train", config, "fine_tuning=LoRA", "max_steps=2"]
    cli(*words, f"adapter_name_or_path={folder}")
    hubs.revisions["tuned"] = folder
    from_hub = [f"adapter_name_or_path={NAME}@tuned", f"download_hub={hub}", "output_dir=fetched"]
    run(*words, *from_hub, cwd=tmp_path, **hubs.environment(tmp_path))
    assert_same_run(tmp_path / "out", tmp_path / "fetched")


@pytest.mark.slow
@pytest.mark.parametrize("is_of_an_earlier_release", [False, True])
def test_a_new_run_takes_the_hubs_newest_model_and_an_earlier_one_keeps_its_own(
    cli, config, hubs, tmp_path, is_of_an_earlier_release
):
    def commands(*each, **changes):
        return run_all(each, cwd=tmp_path, **hubs.environment(tmp_path) | changes)

    local = ["train", config, "fine_tuning=LoRA", "save_steps=3"]
    cli(*local, f"output_dir={tmp_path}/before")
    cli(*local, f"output_dir={tmp_path}/after", f"model_name_or_path={tmp_path}/older")
    words = [*local, f"model_name_or_path={NAME}"]
    commands(words)
    if is_of_an_earlier_release:
        for file in (tmp_path / "out").rglob("*.json"):
            if "token" not in file.name:
                file.write_text(file.read_text().replace("base_commit", "unknown"))

    hubs.revisions["first"], hubs.revisions[None] = hubs.revisions[None], tmp_path / "older"
    continuing = [*words, "adapter_name_or_path=out", "output_dir=further", "max_steps=1"]
    commands([*words, "output_dir=new"], ["eval", "out"], ["eval", "out/checkpoint-3"], continuing)
    rewind(tmp_path / "out", 3)
    commands(words)
    commands([*words, "output_dir=offline"], HF_HUB_OFFLINE="1")
    for ours, expected in {"out": "before", "new": "after", "offline": "after"}.items():
        assert_same_run(tmp_path / ours, tmp_path / expected)


@pytest.mark.parametrize(
    ("name", "module"), [("aistudio", "aistudio_sdk.hub"), ("modelscope", "modelscope")]
)
def test_a_hub_whose_library_is_missing_says_what_to_install(
    cli, data, tmp_path, monkeypatch, name, module
):
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.setenv("AISTUDIO_CACHE_HOME", str(tmp_path))
    rows = data([{"prompt": "q", "completion": "a"}])
    printed = cli("check", rows, "--tokenizer", f"{name}:org/model", exit_code=2)
    assert f"pip install {name}" in printed
