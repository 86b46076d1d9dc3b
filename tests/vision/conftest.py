import pytest
from support import pictures
from support.running import write_config


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    """A tiny vision model of each kind."""
    folder = tmp_path_factory.mktemp("seeing")
    return {family: pictures.write_model(folder / family, family) for family in pictures.KINDS}


@pytest.fixture
def qwen(seeing):
    return seeing["qwen3_vl"]


@pytest.fixture
def run_config(tmp_path, qwen):
    """A short run on mixed rows, which writes to `out`."""
    rows = pictures.write_mixed(tmp_path)
    return write_config(
        tmp_path / "vision.yaml",
        model_name_or_path=qwen,
        train_dataset_path=rows,
        eval_dataset_path=rows,
        max_seq_len=130,
        learning_rate=3e-3,
        max_steps=6,
        max_new_tokens=4,
        device="cpu",
        output_dir=tmp_path / "out",
    )
