"""Each client package, as a user would write it: only the address, the key and the model are set.

A `*_loop` asks about the rain with one tool, and gives the final text. A `*_typed` gives a `Person`. The packages are
imported late, because together that takes many seconds.
"""

import json
import os
from dataclasses import dataclass, field

from pydantic import BaseModel

RAIN = "What is the weather in Oslo?"
ADA = "Ada is 36 years old. Give her name and age."
_ABOUT = "The weather in a city."
_PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}

# Without these, two of the packages would reach for their makers' servers.
os.environ |= {"OPENAI_AGENTS_DISABLE_TRACING": "true", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}


class Person(BaseModel):
    name: str
    age: int


@dataclass
class Server:
    url: str
    key: str
    model: str
    asked_about: list = field(default_factory=list)

    def tool(self):
        def get_weather(city: str) -> str:
            """The weather in a city."""
            self.asked_about.append(city)
            return "wet, 7 degrees"

        return get_weather

    def openai(self):
        import openai

        return openai.AsyncOpenAI(base_url=f"{self.url}/v1", api_key=self.key, _strict_response_validation=True)

    def anthropic(self):
        import anthropic

        return anthropic.AsyncAnthropic(base_url=self.url, api_key=self.key, _strict_response_validation=True)


async def _response(client, streamed, **fields):
    if not streamed:
        return await client.responses.parse(**fields)
    async with client.responses.stream(**fields) as stream:
        return await stream.get_final_response()


async def openai_loop(server, streamed):
    tools = [{"type": "function", "name": "get_weather", "description": _ABOUT, "parameters": _PARAMETERS}]
    async with server.openai() as client:
        first = await _response(client, streamed, model=server.model, input=RAIN, tools=tools)
        results = [
            {
                "type": "function_call_output",
                "call_id": call.call_id,
                "output": server.tool()(**json.loads(call.arguments)),
            }
            for call in first.output
            if call.type == "function_call"
        ]
        again = {"previous_response_id": first.id, "input": results, "tools": tools}
        return (await _response(client, streamed, model=server.model, **again)).output_text


async def openai_typed(server, streamed):
    async with server.openai() as client:
        return (await _response(client, streamed, model=server.model, input=ADA, text_format=Person)).output_parsed


async def _message(client, streamed, **fields):
    if not streamed:
        return await client.messages.parse(max_tokens=4096, **fields)
    async with client.messages.stream(max_tokens=4096, **fields) as stream:
        return await stream.get_final_message()


async def anthropic_loop(server, streamed):
    messages = [{"role": "user", "content": RAIN}]
    fields = {
        "model": server.model,
        "tools": [{"name": "get_weather", "description": _ABOUT, "input_schema": _PARAMETERS}],
    }
    async with server.anthropic() as client:
        first = await _message(client, streamed, messages=messages, **fields)
        results = [
            {"type": "tool_result", "tool_use_id": block.id, "content": server.tool()(**block.input)}
            for block in first.content
            if block.type == "tool_use"
        ]
        messages += [{"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
        return (await _message(client, streamed, messages=messages, **fields)).content[0].text


async def anthropic_typed(server, streamed):
    fields = {"model": server.model, "messages": [{"role": "user", "content": ADA}], "output_format": Person}
    async with server.anthropic() as client:
        return (await _message(client, streamed, **fields)).parsed_output


async def _pydantic_ai(server, streamed, prompt, **options):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIResponsesModel
    from pydantic_ai.providers.openai import OpenAIProvider

    async with server.openai() as client:
        agent = Agent(OpenAIResponsesModel(server.model, provider=OpenAIProvider(openai_client=client)), **options)
        if not streamed:
            return (await agent.run(prompt)).output
        async with agent.run_stream(prompt) as run:
            return await run.get_output()


async def pydantic_ai_loop(server, streamed):
    return await _pydantic_ai(server, streamed, RAIN, tools=[server.tool()])


async def pydantic_ai_typed(server, streamed):
    return await _pydantic_ai(server, streamed, ADA, output_type=Person)


async def _agents(server, streamed, prompt, **options):
    from agents import Agent, OpenAIResponsesModel, Runner

    async with server.openai() as client:
        agent = Agent(name="helper", model=OpenAIResponsesModel(server.model, client), **options)
        if not streamed:
            return (await Runner.run(agent, prompt)).final_output
        run = Runner.run_streamed(agent, prompt)
        async for _ in run.stream_events():
            pass
        return run.final_output


async def agents_loop(server, streamed):
    from agents import function_tool

    return await _agents(server, streamed, RAIN, tools=[function_tool(server.tool())])


async def agents_typed(server, streamed):
    return await _agents(server, streamed, ADA, output_type=Person)


def _litellm(server, streamed, **fields):
    import litellm

    where = {"model": f"hosted_vllm/{server.model}", "api_base": f"{server.url}/v1", "api_key": server.key}
    reply = litellm.completion(stream=streamed, **where, **fields)
    return (litellm.stream_chunk_builder(list(reply)) if streamed else reply).choices[0].message


async def litellm_loop(server, streamed):
    messages = [{"role": "user", "content": RAIN}]
    tools = [
        {"type": "function", "function": {"name": "get_weather", "description": _ABOUT, "parameters": _PARAMETERS}}
    ]
    messages.append(first := _litellm(server, streamed, messages=messages, tools=tools))
    for call in first.tool_calls or ():
        result = server.tool()(**json.loads(call.function.arguments))
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return _litellm(server, streamed, messages=messages, tools=tools).content


async def litellm_typed(server, streamed):
    reply = _litellm(server, streamed, messages=[{"role": "user", "content": ADA}], response_format=Person)
    return Person.model_validate_json(reply.content)


CLIENTS = {
    "openai": (openai_loop, openai_typed),
    "anthropic": (anthropic_loop, anthropic_typed),
    "pydantic-ai": (pydantic_ai_loop, pydantic_ai_typed),
    "openai-agents": (agents_loop, agents_typed),
    "litellm": (litellm_loop, litellm_typed),
}
