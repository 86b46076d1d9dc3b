"""Our models on readers' batches and on plain ids."""

import numpy as np

from erniekit.data.batches.flat import Flat, flatten
from erniekit.data.batches.stream import Position
from erniekit.data.text.replies import ReplyFormat
from erniekit.data.text.tokenizer import Tokenizer
from erniekit.inference.rows import Row
from erniekit.inference.sampling import Sampling
from erniekit.models.store.files import ModelFiles
from erniekit.models.store.tuned import load_tuned
from erniekit.runtime import Runtime


def load(folder, adapter=None, dtype="float32"):
    return load_tuned(ModelFiles(str(folder)), adapter, Runtime(device="cpu", compute_dtype=dtype))


def rows_for(folder, prompts, **sampling):
    """For a batcher, with the tokenizer in `folder`."""
    form = ReplyFormat(Tokenizer(folder), None, ())
    return [Row(ids, Sampling(**sampling), form, number) for number, ids in enumerate(prompts)]


def sequence(model, ids):
    return model.upload(model.prepare(Flat.of_sequence(np.array(ids))))


def logits(model, ids):
    return model.logits(sequence(model, ids)).numpy()


def inputs(model, reader):
    """The reader's first epoch, as the trainer would hand it to the model."""
    batches = reader.as_stream().batches(Position())
    return [model.upload(model.prepare(flatten(batch.forest))) for batch in batches]
