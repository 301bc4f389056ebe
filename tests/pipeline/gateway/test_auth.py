import pytest

from headrace.pipeline.api.openai.errors import HttpError
from headrace.pipeline.gateway.auth import Authenticator
from headrace.schemas.errors import SetupError


@pytest.mark.parametrize(
    "header", ["", "Bearer", "Bearer ", "Bearer sec", "Bearer a:secret", "Basic secret", "Bearer é"]
)
def test_anything_but_a_whole_key_is_refused(header):
    auth = Authenticator(["a:secret"], [])
    assert auth.tenant_of({"authorization": "bearer secret"}) == "a"
    with pytest.raises(HttpError, match="valid key"):
        auth.tenant_of({"authorization": header})


@pytest.mark.parametrize("keys", [[""], ["a:"], [":secret"], ["a.b:secret"], ["my secret"], ["a:secret", "b:secret"]])
def test_a_faulty_key_stops_the_start_and_is_not_quoted(keys):
    with pytest.raises(SetupError, match="--api-key") as caught:
        Authenticator(keys, [])
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize("written", ["https://a.example", "HTTPS://A.example/", "https://a.example:443", "*"])
def test_an_origin_may_be_written_as_people_write_it(written):
    assert Authenticator([], [written]).tenant_of({"origin": "https://a.example"}) == "default"


@pytest.mark.parametrize("origin", ["null", "", "http://a.example", "https://a.example.evil.test", "http://localhost"])
def test_other_origins_are_kept_out(origin):
    with pytest.raises(HttpError, match="--cors-origin"):
        Authenticator([], ["https://a.example"]).tenant_of({"origin": origin})


@pytest.mark.parametrize("written", ["a.example", "https://a.example/app", "https://*.example"])
def test_what_no_browser_would_send_stops_the_start(written):
    with pytest.raises(SetupError, match="--cors-origin"):
        Authenticator([], [written])
