import pytest
from hypothesis import settings

from headrace.stages.checkpoint import Checkpoint
from support import SMOL

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def smol():
    return Checkpoint.open(SMOL, weights=True)
