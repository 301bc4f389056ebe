"""The five client packages against the scripted agent, and the examples for them in docs/gateway.md."""

import re

import anyio
import pytest

from support import ROOT, SMOL
from support.agent import FORECAST, MODEL, PERSON
from support.http import base_url
from support.sdks import CLIENTS, Person, Server

EXAMPLES = dict(re.findall(r"### `(\S+)`\n\n```python\n(.*?)```", (ROOT / "docs/gateway.md").read_text(), re.DOTALL))


@pytest.fixture
def server(agent):
    return Server(base_url(agent.gateway), "k", MODEL)


@pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("client", CLIENTS)
async def test_a_tool_loop_and_a_typed_answer(server, client, streamed):
    loop, typed = CLIENTS[client]
    assert (await loop(server, streamed), server.asked_about) == (FORECAST, ["Oslo"])
    assert await typed(server, streamed) == Person(**PERSON)


@pytest.mark.parametrize("client", CLIENTS)
async def test_the_example_in_the_docs(server, client, capsys):
    code = EXAMPLES[client].replace("http://127.0.0.1:8000", server.url).replace('"unused"', '"k"').replace(SMOL, MODEL)
    await anyio.to_thread.run_sync(exec, code, {"Person": Person, "PROMPT": "Ada is 36."})
    assert capsys.readouterr().out == "name='Ada' age=36\n"


def test_litellm_recognises_a_prompt_that_is_too_long(server):
    import litellm

    where = {"model": f"hosted_vllm/{MODEL}", "api_base": f"{server.url}/v1", "api_key": "k"}
    with pytest.raises(litellm.ContextWindowExceededError):
        litellm.completion(messages=[{"role": "user", "content": "x" * 2000}], **where)
