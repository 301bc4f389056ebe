import pytest

from support.agent import agent_cluster
from support.cluster import STAGES


@pytest.fixture(scope="session")
def agent(broker_url, tmp_path_factory):
    """A whole cluster on the scripted agent, with its `gateway`. Tests share it, so they must not harm it."""
    with agent_cluster(broker_url, tmp_path_factory.mktemp("agent")) as cluster:
        cluster.gateway = cluster.start_all(*STAGES, "gateway")["gateway"]
        yield cluster
