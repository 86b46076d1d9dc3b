import pytest
from peer import mixture_cases


@pytest.fixture(scope="session")
def ernie(tmp_path_factory):
    return mixture_cases.write_ernie(tmp_path_factory.mktemp("mixtures") / "ernie")
