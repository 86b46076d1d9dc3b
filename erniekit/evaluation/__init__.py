"""Evaluation on held-out data: the loss, task metrics, and the verdict on a run."""
