"""Our models on readers' batches and on plain ids."""

import numpy as np

from erniekit.checkpoint.model_files import ModelFiles
from erniekit.checkpoint.tuned_model import load_tuned
from erniekit.config.runtime import Runtime
from erniekit.data.batching.forest import FlatBatch, flatten
from erniekit.data.batching.loader import Position
from erniekit.data.tokenization.replies import ReplyParser
from erniekit.data.tokenization.tokenizer import Tokenizer
from erniekit.inference import scheduler
from erniekit.inference.request import GenerationRequest
from erniekit.inference.sampler import TokenLogprob
from erniekit.inference.sampling_params import SamplingParams


def load(folder, adapter=None, dtype="float32"):
    return load_tuned(ModelFiles(str(folder)), adapter, Runtime(device="cpu", compute_dtype=dtype))


def rows_for(folder, prompts, **sampling):
    """For a batcher, with the tokenizer in `folder`."""
    form = ReplyParser(Tokenizer(folder), None, ())
    return [
        GenerationRequest(ids, SamplingParams(**sampling), form, number)
        for number, ids in enumerate(prompts)
    ]


def spy_on_logits(monkeypatch, choose):
    """Has `choose()` pick each token. Returns the list to which each row of logits is added."""
    seen = []

    def sample(logits, rows):
        seen.extend(logits.row(number).copy() for number in range(len(rows)))
        return [TokenLogprob(choose()) for _ in rows]

    monkeypatch.setattr(scheduler, "sample", sample)
    return seen


def sequence(model, ids):
    return model.upload(model.prepare(FlatBatch.from_sequence(np.array(ids))))


def logits(model, ids):
    return model.logits(sequence(model, ids)).numpy()


def inputs(model, reader):
    """The reader's first epoch, as the trainer would hand it to the model."""
    batches = reader._loader.batches(Position())
    return [model.upload(model.prepare(flatten(batch.forest))) for batch in batches]


def loss_and_gradient(model, reader):
    model.clear_gradients()
    total = 0
    for batch in inputs(model, reader):
        loss = -model(batch).sum()
        loss.backward()
        total += float(loss)
    gradients = [p.grad.numpy().ravel() for p in model.trained_parameters().values()]
    return total, np.concatenate(gradients)
