"""One evaluation: the loss, and the metrics of the model's own answers."""

from collections.abc import Callable
from typing import Any, NamedTuple

from erniekit import distributed
from erniekit.config import FinetuningArguments
from erniekit.data.batches.stream import Stream
from erniekit.data.text.replies import Reply
from erniekit.errors import ConfigError
from erniekit.evaluation.answering import Answering
from erniekit.evaluation.by_source import HeldOutLoss
from erniekit.evaluation.examples import Example, examples_of, question_in
from erniekit.losses.loss import Loss
from erniekit.messages import counted
from erniekit.metrics.metric import Pair
from erniekit.metrics.scoring import Answered, Scores, Scoring
from erniekit.metrics.tables import figures_in
from erniekit.models.model import Model
from erniekit.runtime import Runtime

SAMPLE_TOKENS = 64
#: The sample is the first of this many rows whose answer is a good one.
_SAMPLE_AMONG = 1000


class Assessment(NamedTuple):
    figures: dict[str, Any]
    #: For each row: `row`, `question`, `reference`, `prediction`, `scores` and `quality`.
    answers: list[dict[str, Any]]
    warnings: list[str]


class Evaluation:
    """Every rank calls its methods. What cannot be scored is refused as it is made."""

    def __init__(
        self,
        whole: Stream,
        loss: Loss,
        scoring: Scoring,
        runtime: Runtime,
        run: FinetuningArguments,
    ) -> None:
        self._loss = HeldOutLoss(whole, loss, runtime, run.max_evaluate_steps)
        self._maker, self._max_new_tokens = whole.dataset.recipe.maker, run.max_new_tokens
        self._answering, self._scoring = Answering(whole, runtime), scoring
        self.add_references = self._loss.add_references
        if self._scoring.reads_calls:
            self._maker.replies.check_reads_calls()
        if scoring.metrics:
            chosen = list(self._loss.samples())
        else:  # Only the sample answer is wanted.
            source = next(source for source in whole.dataset.sources if len(source))
            pieces = source.index.pieces[source.samples["first_piece"][:_SAMPLE_AMONG]]
            first = int((pieces["trained_chosen"] > 0).argmax())
            chosen = [(source, [first if source.selection is None else source.selection[first]])]
        self._examples = [
            example
            for own in chosen
            for example in examples_of(*own, self._maker, with_calls=self._scoring.reads_calls)
        ]
        if scoring.metrics and not self._examples:
            raise ConfigError(
                "eval_metrics: No evaluation row has a prompt and a good answer to score. Plain "
                "text has neither. Give rows that have both, or remove the key."
            )
        if scoring.metrics:
            references = [example.reference for example in self._examples]
            distributed.from_first_rank(lambda: scoring.check(references))

    def run(self, model: Model, wants_stop: Callable[[], bool] = bool) -> Assessment:
        """Raises Abandoned if it is asked to stop while it generates, which can take long."""
        if not self._scoring.metrics:
            return Assessment(self._loss.run(model), [], [])
        examples, limit = self._examples, self._max_new_tokens
        replies, cut = zip(*self._answering.answers(model, examples, limit, wants_stop))
        figures = self._loss.run(model)
        pairs = [
            Answered(e.place, Pair(r, e.reference), e.is_last) for e, r in zip(examples, replies)
        ]
        # A user's function may cost money or vary, and ranks must agree on the best step.
        scores = Scores(*distributed.from_first_rank(lambda: self._scoring.of(pairs)))
        for name, own in figures["sources"].items():
            own |= self._scoring.means(
                [s for e, s in zip(examples, scores.rows) if e.source == name]
            )
        answers = list(map(self._described, examples, replies, scores.rows))
        figures |= scores.figures | {"answers": len(examples), "answers_cut_off": sum(cut)}
        return Assessment(figures, answers, scores.warnings)

    def with_a_sample(self, model: Model, assessment: Assessment) -> Assessment:
        """Without metrics, it gets the start of one answer to show."""
        if assessment.answers or not self._examples:
            return assessment
        limit = min(SAMPLE_TOKENS, self._max_new_tokens)
        [(reply, _)] = self._answering.answers(model, self._examples, limit)
        return assessment._replace(answers=[self._described(self._examples[0], reply, {})])

    def _described(
        self, example: Example, reply: Reply, scores: dict[str, float]
    ) -> dict[str, Any]:
        return {
            "row": example.place,
            "question": question_in(example.prompt, self._maker),
            **(
                {"pictures": [str(s.view.picture.source) for s in example.pictures]}
                if example.pictures
                else {}
            ),
            "reference": example.reference.text,
            "prediction": reply.text,
            **({"reasoning": reply.reasoning} if reply.reasoning else {}),
            "scores": scores,
            "quality": self._scoring.quality(scores),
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
