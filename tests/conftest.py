import pytest
from hypothesis import settings

from headrace.stages.checkpoint import Checkpoint
from support import SMOL
from support.broker import shared_broker
from support.tiny import build_checkpoint

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def smol():
    return Checkpoint.open(SMOL, weights=True)


@pytest.fixture(scope="session")
def broker_url(tmp_path_factory):
    with shared_broker(tmp_path_factory.mktemp("broker")) as url:
        yield url


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a two-layer float32 model with random weights."""
    return build_checkpoint(tmp_path_factory.mktemp("tiny"), dtype="float32").folder
