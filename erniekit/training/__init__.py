"""PaddleNLP's Trainer on our readers and decoder, with losses, evaluation and checkpoints."""
