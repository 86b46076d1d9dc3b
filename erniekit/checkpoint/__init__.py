"""Read and write what is stored: model weights, adapters, checkpoints and a run's folder."""
