import gc
import os
import sys
from functools import wraps

import pytest
from hypothesis import settings

from headrace.stages.checkpoint import Checkpoint
from support import SMOL, tiers
from support.broker import Broker, shared_broker
from support.tiny import build_checkpoint

# Torch's threads spin while they wait for each other. On cores that the test workers share, that makes tiny models
# many times slower than one thread does. Torch reads these variables when it is first imported, which is later.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

# At the default of 700, importing torch and transformers sets off many collections that free nothing.
gc.set_threshold(50_000)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="Only the fast tests that need no download and no broker.")


def pytest_ignore_collect(collection_path, config):
    return True if config.getoption("quick") and tiers.is_slow(collection_path) else None


def pytest_collection_modifyitems(config, items):
    items.sort(key=lambda item: tiers.start_order(item.path))
    if config.getoption("quick"):
        left_out = {item for item in items if {"smol", "broker_url"} & set(item.fixturenames)}
        config.hook.pytest_deselected(items=list(left_out))
        items[:] = [item for item in items if item not in left_out]


def pytest_collection_finish():
    gc.freeze()  # The imports live for the whole run, and every full collection would walk them.


@pytest.fixture(scope="session", autouse=True)
def _keep_quick_free_of_downloads(pytestconfig):
    """Skips the tests that reach for SmolLM2 or nats-server without the fixtures for them."""
    open_checkpoint = Checkpoint.open

    @wraps(open_checkpoint)
    def open_unless_downloaded(model, **options):
        return pytest.skip("--quick downloads no model") if model == SMOL else open_checkpoint(model, **options)

    with pytest.MonkeyPatch.context() as patch:
        if pytestconfig.getoption("quick"):
            patch.setattr(Checkpoint, "open", staticmethod(open_unless_downloaded))
            patch.setattr(Broker, "start", lambda _: pytest.skip("--quick starts no broker"))
        yield


@pytest.fixture(scope="module", autouse=True)
def _one_torch_thread():
    """Loading a model sets torch's threads for the whole process, and later test files must not inherit that."""
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)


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
