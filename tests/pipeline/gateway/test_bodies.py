import pytest

from headrace.pipeline.api.openai.errors import HttpError
from headrace.pipeline.gateway.bodies import OpenBodies


def test_a_tenant_at_the_limit_of_open_bodies_is_refused_alone_and_only_meanwhile():
    bodies = OpenBodies()
    with bodies.holding("a", 127 * 2**20):
        bodies.check_room("a", 2**20)
        bodies.check_room("b", 2**30)
        with pytest.raises(HttpError) as raised:
            bodies.check_room("a", 2**20 + 1)
    bodies.check_room("a", 2**20 + 1)
    assert (raised.value.status, raised.value.retryable) == (429, True)
