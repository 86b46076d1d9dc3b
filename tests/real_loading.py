"""The peak memory of loading a model of Llama 3.2 1B's shape, which takes 2.5 GB of disk."""

import math
import sys

import ml_dtypes
import numpy as np
import pytest
from support import tiny
from support.running import peak_of

from erniekit.checkpoint.loading import empty_model, linear_weights
from erniekit.checkpoint.model_files import ModelFiles
from erniekit.config.runtime import Runtime
from erniekit.models.safetensors_io import TensorSpec, stream_arrays

SIZES = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
LOAD = """
import sys
from erniekit.device import prepare_device

folder, device, dtype = sys.argv[1:]
device = prepare_device(device)
from erniekit.checkpoint.model_files import ModelFiles
from erniekit.checkpoint.tuned_model import load_tuned
from erniekit.config.runtime import Runtime

files = ModelFiles(folder)
files.identity
model = load_tuned(files, None, Runtime(device=device, compute_dtype=dtype))
assert all(p._is_initialized() and str(p.dtype).endswith(dtype) for p in model.parameters())
assert float(model.model.norm.weight.astype("float32").sum()) == 1024
"""


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    folder = tiny.write_model(tmp_path_factory.mktemp("large"), **SIZES)
    layout = empty_model(ModelFiles(str(folder)), Runtime(device="cpu"))
    linear = linear_weights(layout)
    shapes = {p: own.shape[:: -1 if p in linear else 1] for p, own in layout.named_parameters()}
    half = np.array(0.5, ml_dtypes.bfloat16)
    weights = ((path, np.broadcast_to(half, shape)) for path, shape in shapes.items())
    forms = {name: TensorSpec([*shape], "bfloat16") for name, shape in shapes.items()}
    stream_arrays({folder / "model.safetensors": forms}, weights)
    yield folder, sum(map(math.prod, shapes.values()))
    (folder / "model.safetensors").unlink()


@pytest.mark.parametrize(("device", "dtype"), [("sim", "bfloat16"), ("cpu", "float32")])
def test_loading_peaks_near_the_weights(large, sim, device, dtype):
    """The plug-in's memory is the host's, so the figure covers both, and Python and Paddle too."""
    folder, count = large
    weights = count * np.dtype(dtype).itemsize
    peak = peak_of("-c", LOAD, folder, device, dtype, command=[sys.executable], **sim)
    print(f"{device}, {dtype}: {peak / weights:.2f} times the weights")
    assert count > 1e9 and weights < peak < 1.3 * weights
