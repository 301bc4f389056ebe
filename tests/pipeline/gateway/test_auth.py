import pytest

from headrace.pipeline.api.openai.errors import HttpError
from headrace.pipeline.gateway.auth import Authenticator
from headrace.pipeline.gateway.browsers import Hosts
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


@pytest.mark.parametrize("host", ["127.0.0.1:8000", "[::1]:8000", "10.1.2.3", "LocalHost:1", "llm.example.com"])
def test_the_console_works_under_an_address_localhost_or_a_listed_name(host):
    auth = Authenticator([], [], ["LLM.example.com"])
    assert auth.tenant_of({"host": host, "origin": f"http://{host.lower()}"}, Hosts.OURS) == "default"
    with pytest.raises(HttpError, match="--cors-origin"):
        auth.tenant_of({"host": host, "origin": "http://127.0.0.1:9"}, Hosts.OURS)


@pytest.mark.parametrize("host", ["", "a.test", "localhost.a.test", "127.0.0.1.a.test:8000", "a.test:localhost"])
def test_under_any_other_name_only_programs_are_served_and_not_by_the_consoles_routes(host):
    auth, node = Authenticator([], []), {"accept-language": "*", "sec-fetch-mode": "cors"}
    for headers in ({}, node):
        assert auth.tenant_of({"host": host} | headers, Hosts.ANY_FOR_PROGRAMS) == "default"
    refused = [
        (Hosts.OURS, {}),
        (Hosts.ANY_FOR_PROGRAMS, {"accept-language": ""}),
        (Hosts.ANY_FOR_PROGRAMS, node | {"sec-fetch-site": "same-origin"}),
        (Hosts.ANY, {"origin": f"http://{host}"}),
    ]
    for hosts, headers in refused:
        with pytest.raises(HttpError, match="not"):
            auth.tenant_of({"host": host} | headers, hosts)
