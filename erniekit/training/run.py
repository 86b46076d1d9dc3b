"""One training run, from loaded readers to the saved result."""

import contextlib
import itertools
import os
import signal
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tqdm import tqdm

from erniekit import distributed
from erniekit.config import Config
from erniekit.data.batches.stream import Step
from erniekit.errors import ErnieKitError, Interrupted
from erniekit.evaluation.by_source import Evaluation, describe
from erniekit.evaluation.showcase import Showcase
from erniekit.files import atomic_folder
from erniekit.losses import references as reference
from erniekit.losses.preference import PreferenceLoss, objective_of
from erniekit.messages import counted
from erniekit.models.decoder import Decoder
from erniekit.models.store import adapters as lora
from erniekit.models.store import saving
from erniekit.readers.base import BaseReader
from erniekit.runs import checkpoints, tensor_state
from erniekit.runs import folder as output
from erniekit.training import hardware
from erniekit.training.journal import Journal, say
from erniekit.training.optimizer import warmup_length
from erniekit.training.stepper import PlanTrainer


class Run:
    def __init__(
        self,
        config: Config,
        decoder: Decoder,
        readers: tuple[BaseReader, BaseReader | None],
        resumed: dict[str, Any] | None,
        model_digest: str,
    ) -> None:
        """`decoder` has the initial weights. The training reader stands where `resumed` left it."""
        self._config, self._decoder, self._model_digest = config, decoder, model_digest
        self._reader, eval_reader = readers
        self._feed, self._folder = self._reader.as_stream(), output.output_folder(config)
        self._resumed = resumed or {}
        self._run = run = hardware.for_device(config.finetuning, self._reader.device)[0]
        self._objective = objective_of(run)
        self._evaluation = self._showcase = None
        if eval_reader is not None:
            self._evaluation = Evaluation(eval_reader, self._objective, run.max_evaluate_steps)
            if self._evaluation.dataset.recipe.maker.template and distributed.rank() == 0:
                self._showcase = Showcase(self._evaluation.dataset)

        self._done = self._resumed.get("step", 0)
        self._total = self._feed.total_steps(run.max_steps, run.num_train_epochs, self._done)
        options = hardware.trainer_options(
            run, self._reader.device, self._feed.geometry, self._total
        )
        self._trainer = PlanTrainer(
            decoder,
            hardware.training_arguments(options),
            run=run,
            reader=self._reader,
            objective=self._objective,
            steps_done=self._done,
            restore=self._restore,
            after_step=self._after_step,
        )

    def train(self) -> None:
        geometry = self._feed.geometry
        parameters = sum(
            int(p.size) for p in tensor_state.trained_parameters(self._decoder).values()
        )
        say(
            f"Plan: {counted(self._total, 'step')} of {counted(geometry.packs_per_step, 'pack')}, "
            f"training {parameters:,} parameters"
            + (f". Resuming from {self._checkpoint(self._done)}." if self._resumed else "")
        )
        if (warmup := warmup_length(self._run, self._total)) >= self._total:
            say(
                f"Warning: the warm-up of {counted(warmup, 'step')} starts at a rate of 0 and "
                "outlasts the run, so the model learns little or nothing. Set warmup_steps and "
                "warmup_ratio to 0, or raise num_train_epochs."
            )
        self._journal = Journal(
            self._config, self._done, self._total, self._resumed.get("tallies", {})
        )
        with contextlib.closing(self._journal):
            self._add_references()
            if not self._resumed:
                self._report(0, "before")
            with self._stopping_on_signals() as signals:
                self._trainer.take_remaining_steps()
            self._journal.close_bar()
            step = self._trainer.steps_done
            if step < self._total:
                raise Interrupted(
                    f"Stopped at step {step} of {self._total}, and saved {self._checkpoint(step)}. "
                    "Run the same command again to resume.",
                    signals[0] if signals else signal.SIGTERM,
                )
            tensor_state.check_finite(self._decoder)
            self._report(step, "after")
            self._finish()

    def _checkpoint(self, step: int) -> Path:
        return checkpoints.folder_of(self._folder, step)

    def _tensors(self) -> tensor_state.State:
        trainer = self._trainer
        return tensor_state.state_of(self._decoder, trainer.adamw, trainer.owned_parameters)

    def _add_references(self) -> None:
        loss = self._objective
        if not (isinstance(loss, PreferenceLoss) and loss.needs_reference):
            return
        if self._resumed:
            reference.load_references(loss, self._checkpoint(self._done))
        count = max(0, self._total - self._done) * self._feed.geometry.accumulation
        batches = itertools.islice(self._feed.endless_batches(), count)
        bar = tqdm(batches, "Scoring with the initial weights", count, leave=False, disable=None)
        with self._trainer.autocast_smart_context_manager():
            reference.add_references(
                loss, self._decoder, self._reader, self._feed.plan.dataset, bar
            )
            if self._evaluation:
                self._evaluation.add_references(self._decoder)

    def _restore(self) -> None:
        trainer = self._trainer
        if self._resumed:
            tensor_state.load_tensors(self._checkpoint(self._done), self._tensors())
            trainer.lr_scheduler.step(self._resumed["schedule_step"])
            if trainer.do_grad_scaling and self._resumed["loss_scale"]:
                trainer.scaler.set_init_loss_scaling(self._resumed["loss_scale"])
        self._journal.start_bar()
        self._start_step()

    def _start_step(self) -> None:
        self._rate = self._trainer.lr_scheduler.last_lr
        self._step_began = time.perf_counter()

    def _after_step(self, number: int, step: Step, metrics: dict[str, float], stop: bool) -> None:
        run = self._run

        def is_due(strategy: str, interval: int | None) -> bool:
            if strategy == "epoch":
                return step.ends_epoch
            return strategy == "steps" and interval is not None and number % interval == 0

        is_last = number == self._total
        self._journal.add_step(number, metrics, step.counts, time.perf_counter() - self._step_began)
        if is_last or is_due(run.logging_strategy, run.logging_steps):
            self._journal.log_step(number, step.epoch, self._rate)
        if not is_last and is_due(run.evaluation_strategy, run.eval_steps):
            self._evaluate(number, f"at step {number}")
        if stop or is_due(run.save_strategy, run.save_steps):
            self._save_checkpoint(number)
        self._start_step()

    def _evaluate(self, step: int, moment: str) -> None:
        if self._evaluation:
            with self._trainer.autocast_smart_context_manager():
                result = self._evaluation.run(self._decoder)
            self._journal.log_evaluation(step, result)
            say(f"Evaluation loss {moment}: {describe(result)}")

    def _report(self, step: int, moment: str) -> None:
        if self._showcase and (step == 0 or self._resumed):
            say(f"Sample prompt: {self._showcase.question()}")
        self._evaluate(step, moment)
        if self._showcase:
            say(f"Sample answer {moment}: {self._showcase.answer(self._decoder)}")

    def _save_checkpoint(self, step: int) -> None:
        trainer = self._trainer
        tensor_state.check_finite(self._decoder)
        state = {
            "step": step,
            "schedule_step": trainer.lr_scheduler.last_epoch,
            "loss_scale": float(trainer.scaler._scale) if trainer.do_grad_scaling else None,
            "model_digest": self._model_digest,
            "packs_per_step": self._feed.geometry.packs_per_step,
            "reader": self._reader.state_dict(),
            "tallies": self._journal.state(),
            "settings": self._config.flat(),
        }
        commit = checkpoints.committing(self._folder, state, self._run.save_total_limit)
        with commit if distributed.rank() == 0 else contextlib.nullcontext() as folder:
            tensor_state.save_tensors(folder, self._tensors())
            if folder and isinstance(loss := self._objective, PreferenceLoss) and loss.reference:
                reference.save_references(loss, folder)
        distributed.exchange(None)  # Wait for rank 0 here, where there is no time limit.

    def _finish(self) -> None:
        is_lora = self._config.model.fine_tuning == "LoRA"
        target = self._folder / ("adapter" if is_lora else "model")
        maker = self._feed.plan.dataset.recipe.maker
        if distributed.rank() == 0:
            try:
                with atomic_folder(target) as folder:
                    if is_lora:
                        lora.save_adapter(folder, self._decoder, self._config.model)
                    else:
                        saving.save_model(folder, self._decoder)
                    saving.save_tokenizer(folder, maker.tokenizer, maker.template)
            except OSError as error:
                raise ErnieKitError(
                    f"Cannot save {target}: {error.strerror}. Free some disk space, and run the "
                    "same command again to resume from the last checkpoint."
                ) from None
        distributed.exchange(None)
        tally = self._journal.run
        saving_ratio = tally["input_tokens"] / tally["positions"]
        say(
            f"Trained {counted(tally['samples'], 'row')} in {tally['seconds']:,.0f} s "
            f"({tally['samples'] / tally['seconds']:,.2f} rows/s). Sharing prefixes computed "
            f"{tally['input_tokens']:,} tokens as {tally['positions']:,} ({saving_ratio:.2f}x)."
        )
        say(f"Saved {target}. Try it: erniekit chat {self._folder}")

    @contextlib.contextmanager
    def _stopping_on_signals(self) -> Iterator[list[int]]:
        received: list[int] = []

        def request_stop(number: int, _: object) -> None:
            if number == signal.SIGINT and number in received:
                raise KeyboardInterrupt
            received.append(number)
            self._trainer.stop_requested = True
            if len(received) == 1 and distributed.local_rank() == 0:
                os.write(2, b"\nSaving after this step. Press Ctrl-C again to stop at once.\n")

        earlier = {n: signal.signal(n, request_stop) for n in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield received
        finally:
            for number, handler in earlier.items():
                signal.signal(number, handler)
