import pytest

from support.tiny import build_checkpoint


@pytest.fixture(scope="session")
def original(tmp_path_factory):
    return build_checkpoint(tmp_path_factory.mktemp("original"), added_tokens=["<think>"], num_hidden_layers=1)
