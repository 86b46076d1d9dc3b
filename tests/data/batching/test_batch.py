"""A batch can be made from token sequences in memory, with no data set."""

from collections import Counter

import numpy as np
import pytest
from peer import cases
from support.models import load, logits

from erniekit import FinetuningArguments
from erniekit.data.batching.batch import Batch
from erniekit.data.batching.forest import IGNORE_INDEX, PackFormat, PlacedSequence
from erniekit.distributed import ParallelDims
from erniekit.losses.base import build_loss


def test_the_loss_of_answers_behind_one_prompt_is_that_of_each_alone():
    model, prompt, answers = load(cases.family_folder("llama")), [5, 6, 7], [[8, 9], [10, 11, 12]]
    sequences, expected = [], []
    for number, answer in enumerate(answers):
        tokens = np.array([*prompt, *answer])
        labels = np.array([IGNORE_INDEX, IGNORE_INDEX, *answer, IGNORE_INDEX])
        sequences.append([PlacedSequence(tokens, labels, shared=2 if number else 0)])
        scores = logits(model, tokens)[2:-1]
        expected += list(np.log(np.exp(scores).sum(1)) - scores[range(len(answer)), answer])

    batch = Batch.from_packs([sequences], PackFormat(max_seq_len=16, pad_id=0), batch_size=1)
    loss = build_loss(FinetuningArguments(), ParallelDims())
    sums = loss.sums(model(model.upload(loss.prepare(model, batch))), batch, None)
    found = loss.metrics(sums.numpy(), Counter(tokens=len(expected)))["loss"]
    assert found == pytest.approx(np.mean(expected), abs=1e-5)
