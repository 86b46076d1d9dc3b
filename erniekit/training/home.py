"""A run's dealings with its folder: find it finished, go on from it, make it longer, or begin."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from erniekit import distributed
from erniekit.config import FinetuningArguments, ModelArguments
from erniekit.config.config import public_settings
from erniekit.data.batches.stream import Stream
from erniekit.models.store.files import ModelFiles
from erniekit.runs import resuming, writing
from erniekit.runs.folder import RunFolder
from erniekit.trackers.tracker import Tracked, Trackers
from erniekit.training.events import Voice


class Home:
    """Every rank makes one and calls its methods. Only rank 0 has a claim."""

    def __init__(
        self,
        folder: RunFolder,
        claim: writing.Claim | None,
        voice: Voice,
        *,
        model: ModelArguments,
        run: FinetuningArguments,
        settings: Mapping[str, Any],
    ) -> None:
        """`settings` have the defaults of the run that is in the folder, if there is one."""
        self._folder, self._claim, self._voice = folder, claim, voice
        self._model, self._run = model, run
        self.is_finished = False
        #: The steps of the finished run in the folder, if that is being made longer.
        self._outgrown = 0
        if not run.overwrite_output_dir:
            self.is_finished, self._outgrown = distributed.from_first_rank(
                lambda: (
                    resuming.is_finished(folder, settings),
                    resuming.steps_to_outgrow(folder, settings),
                )
            )
        elif claim:
            claim.check_replaceable(model.base, model.adapter)

    @property
    def is_made_longer(self) -> bool:
        return self._outgrown > 0

    def confirm_finished(self, stream: Stream, held_out: list[Stream], scores: str | None) -> None:
        self._check_same_basis(stream, scores)
        now = resuming.selection_data(self._run, held_out)
        distributed.from_first_rank(lambda: resuming.check_same_selection(self._folder, now))
        result = self._folder.result
        self._voice.note(
            f"This run is already finished: see {result}. To go on, raise num_train_epochs or "
            "max_steps. To redo it, add overwrite_output_dir=true."
        )

    def _check_same_basis(self, stream: Stream, scores: str | None) -> None:
        distributed.from_first_rank(
            lambda: resuming.check_same_basis(
                self._folder,
                stream,
                lambda: ModelFiles(self._model.base).identity,
                self._model.adapter,
                scores,
            )
        )

    def resume(self, origin: resuming.Origin, stream: Stream) -> dict[str, Any]:
        """The checkpoint's state, or nothing. Moves the stream there."""
        if self._outgrown:
            self._check_same_basis(stream, origin.scores)
        find = (
            resuming.find_own_progress
            if self._run.overwrite_output_dir
            else resuming.find_checkpoint
        )
        state = distributed.from_first_rank(
            lambda: find(self._folder, origin, stream, self._voice.warn)
        )
        if self._outgrown and (patience := self._run.early_stopping_patience):
            resuming.check_patience(self._folder, state or {}, self._outgrown, patience)
        if state:
            if warning := stream.restore(state["reader"]):
                self._voice.warn(warning)
            if changed := resuming.changes_since(state, origin).items():
                listed = ", ".join(f"{key} ({old} to {new})" for key, (old, new) in changed)
                self._voice.warn(f"Changed since the checkpoint: {listed}.")
        return state or {}

    def check_length(self, steps: int) -> None:
        if steps <= self._outgrown:
            raise resuming.no_longer(self._folder, self._outgrown)

    def begin(
        self, origin: resuming.Origin, chosen: Iterable[str], streams: list[Stream], done: int
    ) -> writing.Writer | None:
        if self._claim is None:
            return None
        self._claim.go_on_from(done)
        folder, replaces = self._folder, not done and self._run.overwrite_output_dir
        skipped = writing.skipped_rows(stream.dataset for stream in streams)
        if self._outgrown:
            aside = self._claim.set_result_aside()
            self._voice.note(
                f"The run is made longer, at the longer run's rates. Its result so far is {aside}."
                + " It has no checkpoint, so it starts at step 1." * (not done)
            )
        mark = {
            "scores": origin.scores,
            "base_commit": origin.base_commit,
            "selection_data": resuming.selection_data(self._run, streams[1:]),
        }
        state = streams[0].state()
        writer = self._claim.begin(origin.settings, chosen, state, skipped, mark, anew=replaces)
        if skipped:
            self._voice.note(
                f"The rows that are not trained whole are listed in {folder.skipped_file}."
            )
        if (replaces or self._outgrown) and folder.export.exists():
            self._voice.note(f"{folder.export} is from the earlier run, and is left as it is.")
        return writer

    def trackers(self, writer: writing.Writer, settings: Mapping[str, Any], done: int) -> Trackers:
        folder, run = self._folder, self._run
        folders = {n: Path(run.logging_dir or folder.charts[n]).expanduser() for n in run.report_to}
        name, identity = folder.path.resolve().name, writer.tracking_id(anew=not done)
        own = Tracked(name, identity, public_settings(settings))
        return Trackers(folders, own, self._voice.warn)
