"""Evaluate a model on held-out data: its loss, and the metrics of its own answers."""

import dataclasses
import itertools
import statistics
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import paddle
from tqdm import tqdm

from erniekit.config import FinetuningArguments
from erniekit.config.runtime import Runtime
from erniekit.data.batching.forest import IGNORE
from erniekit.data.batching.loader import BatchLoader, PlannedBatch, Position
from erniekit.data.batching.plan import Plan
from erniekit.data.index.dataset import Dataset, IndexedSource
from erniekit.data.inspection import find_overlap
from erniekit.data.tokenization.replies import Reply
from erniekit.errors import ConfigError
from erniekit.evaluation.examples import (
    Example,
    Samples,
    drawn,
    examples_of,
    question_in,
    samples_in,
)
from erniekit.evaluation.metrics import CustomMetric, Pair
from erniekit.evaluation.scoring import Answered, Scores, Scoring, classes_of, metrics_for
from erniekit.evaluation.verdict import Baseline, Evidence, Scored, figures_in
from erniekit.inference.request import GenerationRequest, SamplingParams
from erniekit.inference.scheduler import Scheduler
from erniekit.losses.base import Loss
from erniekit.models.model import Model
from erniekit.utils.text import counted

# WAS-MODULE-DOC The model's own answers to held-out prompts, over all ranks.


_ROWS_AT_ONCE = 32
_STOPPING = 1 << 30


class EvalInterrupted(Exception):
    """The ranks have agreed to stop, and so leave the answers unfinished."""


class EvalGenerator:
    def __init__(self, stream: BatchLoader, runtime: Runtime) -> None:
        self._form, self._runtime = stream.dataset.processor.reply_parser, runtime
        # So the cache fits where a training step's activations were.
        positions = (
            stream.batch_layout.batch_size * stream.dataset.preprocessor.settings.max_seq_len
        )
        self._most_tokens = positions * (2 if runtime.recompute else 12)

    def answers(
        self,
        model: Model,
        examples: Sequence[Example],
        max_new_tokens: int,
        wants_stop: Callable[[], bool] = bool,
    ) -> list[tuple[Reply, str]]:
        """Every rank calls this, and gets each greedy answer with its `finish_reason`."""

        dims = self._runtime.dims

        def busiest(rows: int) -> int:
            if (most := dims.all_max(_STOPPING if wants_stop() else rows)) == _STOPPING:
                raise EvalInterrupted
            return most

        # In this order, rows that begin alike are in the batch together.
        order = sorted(range(len(examples)), key=lambda n: examples[n].prompt.tobytes())
        own = order[dims.dp_rank :: dims.dp_size]
        sampling = SamplingParams(max_new_tokens=max_new_tokens)
        rows = (
            GenerationRequest(
                examples[n].prompt.tolist(), sampling, self._form, n, (), examples[n].images
            )
            for n in own
        )
        finished = Scheduler(model, _ROWS_AT_ONCE, self._most_tokens).answer(rows, busiest)
        with self._runtime.autocast():
            bar = tqdm(finished, "Answering", len(own), leave=False, disable=None, delay=1)
            found = [(row.number, vars(_reply_of(row)), row.finish_reason) for row in bar]
        everyones = sorted(itertools.chain.from_iterable(dims.all_gather(found)))
        return [(Reply(**reply), reason) for _, reply, reason in everyones]


def _reply_of(row: GenerationRequest) -> Reply:
    """One row's overflow must not cost a run its result."""
    return Reply.plain("") if row.finish_reason == "error" else row.reply()


class HeldOutLoss:
    """Scoring a model on the evaluation data, source by source. Every row counts once."""

    def __init__(self, whole: BatchLoader, loss: Loss, runtime: Runtime, max_batches: int) -> None:
        """`max_batches` is over all sources, or -1 for no limit."""
        self._loss, self._runtime = loss, runtime
        loss.check(whole.dataset)
        preprocessor = whole.dataset.preprocessor
        self._streams = {
            source.name: BatchLoader(
                Plan(Dataset([source], preprocessor), seed=0, split="eval"), whole.batch_layout
            )
            for source in whole.dataset.sources
            if len(source)
        }
        self._quotas = (
            _deal(self._streams, max_batches) if max_batches > 0 else dict.fromkeys(self._streams)
        )

    def add_references(self, initial: Model) -> None:
        with self._runtime.autocast():
            for name in self._quotas:
                self._loss.add_references(initial, self._batches(name))

    def samples(self) -> Iterator[tuple[IndexedSource, list[int]]]:
        """Each source, with the numbers of the samples that are scored."""
        for name, quota in self._quotas.items():
            stream = self._streams[name]
            [source], steps = stream.dataset.sources, itertools.islice(stream.steps(0), quota)
            yield source, np.unique(np.concatenate([s.entries["sample"] for s in steps])).tolist()

    def run(self, model: Model) -> dict[str, Any]:
        """The figures over all sources, and under `sources` for each."""
        model.eval()
        with self._runtime.autocast(), paddle.no_grad():
            results = {name: self._source(model, name) for name in self._quotas}
        sums, counts = zip(*results.values())
        by_source = {name: self._metrics(*result) for name, result in results.items()}
        return self._metrics(sum(sums), sum(counts, Counter())) | {"sources": by_source}

    def _batches(self, name: str) -> Iterator[PlannedBatch]:
        return itertools.islice(self._streams[name].batches(Position()), self._quotas[name])

    def _source(self, model: Model, name: str) -> tuple[Any, Counter[str]]:
        sums: Any = 0
        counts: Counter[str] = Counter()
        self._loss.survey(model, self._batches(name))
        prepare = partial(self._loss.prepare, model)
        for batch, prepared in self._streams[name].consume(self._batches(name), prepare):
            counts += batch.step.counts  # Without accumulation, each is a step of its own.
            inputs = model.upload(prepared)
            results = model.results(inputs)
            own = self._loss.sums(results[0], batch, inputs.targets).numpy()
            # A rejected answer is not what the model should say.
            is_wanted = batch.forest.sides[batch.forest.labels != IGNORE] == 0
            hits = results.numpy()[1, : len(is_wanted)][is_wanted].sum()
            sums += np.append(own, hits).astype(np.float64)
        return np.sum(self._runtime.dims.all_gather(sums.tolist()), axis=0), counts

    def _metrics(self, sums: Any, counts: Counter[str]) -> dict[str, Any]:
        metrics = self._loss.metrics(sums[:-1], counts)
        if counts["chosen_tokens"]:
            metrics["token_accuracy"] = sums[-1] / counts["chosen_tokens"]
        named = {f"eval_{name}": float(value) for name, value in metrics.items()}
        return named | {"trained_tokens": counts["tokens"]}


def _deal(streams: dict[str, BatchLoader], batches: int) -> dict[str, Any]:
    """Deal batches out to the sources in turn, for as long as each has more."""
    steps = (zip(itertools.repeat(name), stream.steps(0)) for name, stream in streams.items())
    turns = filter(None, itertools.chain.from_iterable(itertools.zip_longest(*steps)))
    return Counter(name for name, _ in itertools.islice(turns, min(batches, sys.maxsize)))


# WAS-MODULE-DOC One evaluation: the loss, and the metrics of the model's own answers.


SAMPLE_TOKENS = 64
#: The sample is the first of this many rows whose answer is a good one.
_SAMPLE_AMONG = 1000
#: Bounds on what is generated for a metric that was chosen.
_FEWEST_ANSWERS, _MOST_ANSWERS, _MOST_ANSWER_TOKENS, _SHORTEST_LIMIT = 32, 1000, 16384, 16
#: This many training rows tell the kind of task, and its classes.
_TRAINED_ANSWERS = 5000


class EvalResult(NamedTuple):
    figures: dict[str, Any]
    #: For each row: `row`, `question`, `reference`, `prediction`, `scores` and `quality`.
    answers: list[dict[str, Any]]
    warnings: list[str]


class Evaluator:
    """Every rank calls its methods. What cannot be scored is refused as it is made."""

    def __init__(
        self,
        whole: BatchLoader,
        loss: Loss,
        scoring: Scoring,
        runtime: Runtime,
        run: FinetuningArguments,
        training: Dataset | None = None,
    ) -> None:
        """The training data, if there is any, helps to tell what kind of task this is."""
        self._loss = HeldOutLoss(whole, loss, runtime, run.max_evaluate_steps)
        self._dims = runtime.dims
        self._dataset, self._training = whole.dataset, training
        self._processor, self._answering = whole.dataset.processor, EvalGenerator(whole, runtime)
        self.scoring, self._max_new_tokens = (
            scoring,
            run.max_new_tokens or SamplingParams().max_new_tokens,
        )
        self.add_references = self._loss.add_references
        self._samples = list(self._loss.samples())
        self._examples: list[Example] = []
        #: What was chosen for a config without `eval_metrics`, as `key=value`.
        self.choices = ""
        if scoring.metrics:
            self._use_named_metrics()
        elif not run.eval_metrics and not loss.figures:  # A preference loss has its own figures.
            self._choose_metrics(run.max_new_tokens)
        if not self.scoring.metrics:  # Only the sample answer is wanted.
            source = next(source for source in whole.dataset.sources if len(source))
            pieces = source.index.pieces[source.samples["first_piece"][:_SAMPLE_AMONG]]
            first = int((pieces["trained_chosen"] > 0).argmax())
            sample = first if source.selection is None else source.selection[first]
            self._examples = self._examples_of([(source, [sample])], with_calls=False)

    def _use_named_metrics(self) -> None:
        if self.scoring.reads_calls:
            self._processor.reply_parser.check_reads_calls()
        self._examples = self._examples_of(self._samples, with_calls=self.scoring.reads_calls)
        if not self._examples:
            raise ConfigError(
                "eval_metrics: No evaluation row has a prompt and a good answer to score. Plain "
                "text has neither. Give rows that have both, or remove the key."
            )
        references = [example.reference for example in self._examples]
        self._dims.from_first_rank(lambda: self.scoring.check(references))

    def _choose_metrics(self, max_new_tokens: int | None) -> None:
        """Nobody asked for these answers, so their number and length are bounded."""
        examples = self._examples_of(drawn(self._samples, _MOST_ANSWERS), with_calls=True)
        if not examples:
            return
        mean_length = statistics.fmean(example.answer_length for example in examples)
        count = max(_FEWEST_ANSWERS, min(_MOST_ANSWERS, int(_MOST_ANSWER_TOKENS / mean_length)))
        self._examples = self._examples_of(drawn(self._samples, count), with_calls=True) or examples
        own = [example.reference for example in self._examples]
        names = metrics_for(own + self._trained_answers, has_images=self._dataset.has_images)
        # The training rows may be of a kind that no held-out row is.
        if not Scoring(names).can_score(own):
            names = metrics_for(own, has_images=self._dataset.has_images)
        self.scoring, self.choices = Scoring(names), f"eval_metrics={','.join(names)}"
        if max_new_tokens is None:
            longest = max(example.answer_length for example in self._examples)
            self._max_new_tokens = max(_SHORTEST_LIMIT, 2 * longest)
            self.choices += f" max_new_tokens={self._max_new_tokens}"

    def _examples_of(self, samples: Samples, *, with_calls: bool) -> list[Example]:
        return [
            e for own in samples for e in examples_of(*own, self._processor, with_calls=with_calls)
        ]

    @cached_property
    def _trained_answers(self) -> list[Reply]:
        samples = drawn(samples_in(self._training), _TRAINED_ANSWERS) if self._training else []
        examples = self._examples_of(samples, with_calls=False)
        return [example.reference for example in examples if not example.reference.tool_calls]

    def run(self, model: Model, wants_stop: Callable[[], bool] = bool) -> EvalResult:
        """Raises Abandoned if it is asked to stop while it generates, which can take long."""
        if not self.scoring.metrics:
            return EvalResult(self._loss.run(model), [], [])
        examples, limit = self._examples, self._max_new_tokens
        replies, reasons = zip(*self._answering.answers(model, examples, limit, wants_stop))
        figures = self._loss.run(model)
        pairs = [
            Answered(e.place, Pair(r, e.reference), e.is_last) for e, r in zip(examples, replies)
        ]
        # A user's function may cost money or vary, and ranks must agree on the best step.
        scores = Scores(*self._dims.from_first_rank(lambda: self.scoring.of(pairs)))
        for name, own in figures["sources"].items():
            own |= self.scoring.means(
                [s for e, s in zip(examples, scores.rows) if e.source == name]
            )
        answers = list(map(self._described, examples, replies, scores.rows))
        figures |= scores.figures
        figures |= {"answers": len(examples), "answers_cut_off": reasons.count("length")}
        if failed := reasons.count("error"):
            figures["answers_not_finite"] = failed
            scores.warnings.append(
                f"Warning: the model's output is not finite for {counted(failed, 'row')}, whose "
                "answers count as empty."
            )
        return EvalResult(figures, answers, scores.warnings)

    def with_a_sample(self, model: Model, assessment: EvalResult) -> EvalResult:
        """Without metrics, it gets the start of one answer to show."""
        if assessment.answers or not self._examples:
            return assessment
        limit = min(SAMPLE_TOKENS, self._max_new_tokens)
        [(reply, _)] = self._answering.answers(model, self._examples, limit)
        return assessment._replace(answers=[self._described(self._examples[0], reply, {})])

    def evidence(
        self,
        before: Mapping[str, Any],
        answers_before: Sequence[Mapping[str, Any]],
        after: EvalResult,
        preferred_metric: str,
    ) -> Evidence:
        """For the verdict. It goes by the first metric, unless the preferred one is among them."""
        metrics = self.scoring.metrics
        evidence = Evidence(
            before=before,
            after=after.figures,
            rows=sum(len(numbers) for _, numbers in self._samples),
            seen_rows=sum(1 for _ in find_overlap(self._training, self._dataset))
            if self._training
            else 0,
        )
        if not metrics:
            return evidence
        metric = preferred_metric if preferred_metric in metrics else next(iter(metrics))
        references = [example.reference for example in self._examples]
        longest = max(example.answer_length for example in self._examples)
        evidence = dataclasses.replace(
            evidence,
            predictions=[answer["prediction"] for answer in after.answers],
            cuts_references=longest - 1 > self._max_new_tokens,
        )
        if metric == "exact_match":
            classes = classes_of(references + self._trained_answers)
            evidence = dataclasses.replace(evidence, classes=classes)
        old, new = (
            [answer["scores"][metric] for answer in answers if metric in answer["scores"]]
            for answers in (answers_before, after.answers)
        )
        # A resumed run may have begun with another metric, or with other held-out rows.
        if not new or [a["reference"] for a in answers_before] != [r.text for r in references]:
            return evidence
        if len(old) != len(new):
            return evidence
        scored = Scored(
            metric=metric,
            lower_is_better=metrics[metric].lower_is_better,
            before=old,
            after=new,
            baseline=self._baseline(metric, after),
        )
        return dataclasses.replace(evidence, scored=scored)

    def _baseline(self, name: str, after: EvalResult) -> Baseline | None:
        metric = self.scoring.metrics[name]
        judged = [e.reference for e, a in zip(self._examples, after.answers) if name in a["scores"]]
        [(text, count)] = Counter(reference.text.strip() for reference in judged).most_common(1)
        if isinstance(metric, CustomMetric) or count == 1:  # A user's function may cost money.
            return None
        commonest = next(reference for reference in judged if reference.text.strip() == text)
        scores = [metric.score(commonest, reference) or 0 for reference in judged]
        return Baseline(text, scores, is_the_only_answer=count == len(judged))

    def _described(
        self, example: Example, reply: Reply, scores: dict[str, float]
    ) -> dict[str, Any]:
        return {
            "row": example.place,
            "question": question_in(example.prompt, self._processor),
            **(
                {"pictures": [str(s.view.image.source) for s in example.images]}
                if example.images
                else {}
            ),
            "reference": example.reference.text,
            "prediction": reply.text,
            **({"reasoning": reply.reasoning} if reply.reasoning else {}),
            "scores": scores,
            "quality": self.scoring.quality(scores),
        }


def describe(result: dict[str, Any]) -> str:
    figures = figures_in(result)
    text = f"{figures.pop('loss'):.4f} over {result['trained_tokens']:,} tokens"
    if "reward_accuracy" in figures:
        text += f", reward accuracy {figures.pop('reward_accuracy'):.0%}"
        text += f", margin {figures.pop('reward_margin'):.4f}"
        del figures["reward_chosen"], figures["reward_rejected"]
    if "token_accuracy" in figures:
        text += f", token accuracy {figures.pop('token_accuracy'):.1%}"
    text += "".join(f", {name} {value:.4f}" for name, value in figures.items())
    if cut := result.get("answers_cut_off"):
        text += f" ({cut:,} of {counted(result['answers'], 'answer')} cut off at max_new_tokens)"
    sources = result.get("sources", {})
    parts = [f"\n  {name}: {describe(own)}" for name, own in sources.items() if len(sources) > 1]
    return text + "".join(parts)
