"""`erniekit.train` as a guest in someone's program."""

import json
import logging
import os
import random
import signal
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.marks import slow
from support.running import assert_same_curve, metrics, result_bytes, run

from erniekit import (
    Config,
    ConfigError,
    DataArguments,
    FinetuningArguments,
    Interrupted,
    ModelArguments,
    load_config,
    train,
)


@pytest.fixture
def program(tmp_path, config):
    """Runs a script, in which `settings(name, *overrides)` is a run that writes to `name`."""

    def run_program(code, *launcher):
        head = f"""
            from erniekit import load_config, train
            def settings(name, *overrides):
                return load_config("{config}", [f"output_dir={tmp_path}/{{name}}", *overrides])
        """
        (tmp_path / "program.py").write_text(textwrap.dedent(head) + textwrap.dedent(code))
        return run(*launcher, tmp_path / "program.py", command=[sys.executable], cwd=tmp_path)

    return run_program


def at_step(number, act):
    return lambda event: (event.kind, event.step) == ("step", number) and act(event)


@pytest.mark.parametrize("ranks", [1, slow(2)])
def test_the_result_and_the_events_say_what_the_folder_holds(config, tmp_path, capfd, ranks):
    words = [f"nproc_per_node={ranks}", "logging_steps=2", "save_steps=4"]
    events, out = [], tmp_path / "out"
    result = train(load_config(config, words), callbacks=[events.append])
    assert capfd.readouterr() == ("", "")
    assert (result.folder, result.steps) == (out, 6) and (out / "model/config.json").exists()

    def told(kind, key):
        return [(event.step, event.metrics[key]) for event in events if event.kind == kind]

    assert told("log", "loss") == metrics(out) and result.metrics["loss"] == metrics(out)[-1][1]
    assert told("evaluation", "eval_loss") == metrics(out, "eval_loss")
    assert result.metrics["eval_loss"] == metrics(out, "eval_loss")[-1][1]
    assert [step for step, _ in told("step", "loss")] == [1, 2, 3, 4, 5, 6]
    assert [(e.step, e.steps) for e in events if e.kind == "checkpoint"] == [(4, 6)]
    assert train(load_config(config, words[1:])) == result, "A finished run has its result too."


@pytest.mark.slow
def test_runs_in_one_process_do_not_touch_each_other(config, tmp_path):
    words = ["fine_tuning=LoRA", "lora_dropout=0.2"]
    run("train", config, *words)

    def bytes_of(name, *more):
        result = train(load_config(config, [*words, f"output_dir={tmp_path / name}", *more]))
        return result_bytes(result.folder)

    assert bytes_of("other", "seed=5", "lora_rank=2") != bytes_of("second")
    with ThreadPoolExecutor(2) as pool:
        threads = list(pool.map(bytes_of, ("third", "fourth")))
    assert [result_bytes(tmp_path / "second"), *threads] == 3 * [result_bytes(tmp_path / "out")]


def test_a_config_built_in_python_trains_as_its_yaml_does(config, model, tmp_path):
    by_hand = Config(
        model=ModelArguments(model_name_or_path=str(model), fine_tuning="Full"),
        data=DataArguments(train_dataset_path=str(tmp_path / "train.jsonl"), max_seq_len=160),
        finetuning=FinetuningArguments(
            learning_rate=3e-3, max_steps=6, device="cpu", output_dir=str(tmp_path / "hand")
        ),
    )
    assert result_bytes(train(by_hand).folder) == result_bytes(train(load_config(config)).folder)


def test_wrong_arguments_are_named(config):
    with pytest.raises(TypeError, match="load_config"):
        train(str(config))
    with pytest.raises(TypeError, match="takes an Event"):
        train(load_config(config), callbacks=["wandb"])
    with pytest.raises(ConfigError, match="no data file"):
        train(load_config(config, ["train_dataset_path=missing.jsonl"]))


def test_without_do_train_it_only_evaluates(cli, config, tmp_path):
    result = train(load_config(config, ["do_train=false"]))
    assert result.steps == 0 and not (tmp_path / "out").exists()
    assert result.metrics == json.loads(cli("eval", config, "--json"))


@pytest.mark.parametrize("how", ["stop", "fail"])
def test_a_callback_that_stops_or_fails_costs_no_step(config, tmp_path, how):
    act = {"stop": lambda event: event.stop(), "fail": lambda event: event.no_such_field}[how]
    with pytest.raises({"stop": Interrupted, "fail": AttributeError}[how]):
        train(load_config(config), [at_step(2, act)])
    assert [path.name for path in tmp_path.glob("out/checkpoint-*")] == ["checkpoint-2"]
    whole = train(load_config(config, [f"output_dir={tmp_path}/whole"]))
    assert result_bytes(train(load_config(config)).folder) == result_bytes(whole.folder)


@pytest.mark.slow
def test_a_callback_in_a_thread_stops_two_ranks(config, tmp_path):
    endless = load_config(config, ["nproc_per_node=2", "max_steps=99999", "save_steps=99999"])
    with ThreadPoolExecutor(1) as pool, pytest.raises(Interrupted, match="and saved"):
        pool.submit(train, endless, [at_step(2, lambda event: event.stop())]).result()
    assert (tmp_path / f"out/checkpoint-{metrics(tmp_path / 'out')[-1][0]}").exists()


def test_the_programs_own_handler_hears_of_a_signal_once_the_run_is_saved(config, tmp_path):
    saved_by_then = []

    def handler(*_):
        saved_by_then.append((tmp_path / "out/checkpoint-3").exists())

    earlier = signal.signal(signal.SIGTERM, handler)
    try:
        with pytest.raises(Interrupted):
            train(load_config(config), [at_step(3, lambda _: os.kill(os.getpid(), signal.SIGTERM))])
        assert signal.getsignal(signal.SIGTERM) is handler and saved_by_then == [True]
    finally:
        signal.signal(signal.SIGTERM, earlier)


def test_the_programs_generators_are_not_seeded(config, tmp_path):
    draws = []
    for name in ("first", "second"):
        train(load_config(config, ["max_steps=1", f"output_dir={tmp_path / name}"]))
        draws += [random.random(), np.random.random()]
    assert len(set(draws)) == 4


def test_events_reach_the_log(config, caplog):
    with caplog.at_level(logging.INFO, "erniekit"):
        train(load_config(config, ["max_steps=1", "warmup_steps=1"]))
    assert "Step 1/1: loss" in caplog.text
    warmup, verdict = (r.message for r in caplog.records if r.levelno == logging.WARNING)
    assert "outlasts the run" in warmup and "did not get better" in verdict


@pytest.mark.parametrize("where", ["thread", slow("event loop")])
def test_the_process_is_left_as_it_was_found(program, where):
    """Paddle is first imported by the call. A notebook runs its cells inside an event loop."""
    printed = program(f"""
        import asyncio, faulthandler, logging, os, signal, sys, warnings
        from concurrent.futures import ThreadPoolExecutor

        def state():
            # The kernel's own view shows handlers that C++ has set.
            status = [line for line in open("/proc/thread-self/status") if "SigBlk" in line]
            caught = [line.split()[1] for line in open("/proc/self/status") if "SigCgt" in line]
            root = logging.getLogger()
            return (
                status, int(caught[0], 16) % (1 << 31), list(map(signal.getsignal, range(1, 32))),
                root.handlers[:], root.level, sys.stdout, sys.stderr, os.getcwd(),
            )

        async def cell():
            return train(settings("out"))

        signal.signal(signal.SIGTERM, lambda *_: print("my handler"))
        faulthandler.enable()
        before = state()
        if {where!r} == "thread":
            print(ThreadPoolExecutor().submit(train, settings("out")).result().steps)
        else:
            print(asyncio.run(cell()).steps)
        for then, now in zip(before, state()):
            assert then == now, (then, now)
        os.kill(os.getpid(), signal.SIGTERM)
        logging.getLogger("mine").warning("my record")
        warnings.warn("my warning")
    """)
    assert printed.startswith("6\n") and all(
        f"my {thing}" in printed for thing in ("handler", "record", "warning")
    )


@pytest.mark.slow
def test_train_runs_twice_under_the_users_own_launcher(program, config, tmp_path):
    launcher = ["-m", "paddle.distributed.launch", "--host", "127.0.0.1", "--nproc_per_node", 2]
    code = """
        import os
        from erniekit import ConfigError
        try:
            train(settings("failed", "train_dataset_path=missing.jsonl"))
        except ConfigError:
            results = [train(settings(name, "global_batch_size=2")) for name in ("first", "second")]
            with open("rank" + os.environ["PADDLE_TRAINER_ID"], "w") as file:
                print([(result.steps, result.metrics["loss"]) for result in results], file=file)
    """
    program(code, *launcher)
    alone = train(load_config(config, ["global_batch_size=2"]))
    assert_same_curve(alone.folder, tmp_path / "first")
    assert result_bytes(tmp_path / "first") == result_bytes(tmp_path / "second")
    expected = f"{2 * [metrics(tmp_path / 'first')[-1]]}\n"
    assert (tmp_path / "rank0").read_text() == (tmp_path / "rank1").read_text() == expected
