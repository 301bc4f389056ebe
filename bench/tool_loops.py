"""Agents' tool loops on real models, over HTTP. Exits with 1 if a check fails.

In a loop, a question must lead to the right calls, and their results to an answer that states them. The checks cover
each way to ask. Then 20 varied loops are counted, which may fail: that count measures the model as much as the server.
"""

import argparse
import json
import re
import secrets
import sys
from dataclasses import dataclass, field, replace
from itertools import product

import anyio
import httpx2
import servers

MODELS = ("HuggingFaceTB/SmolLM3-3B", "ibm-granite/granite-3.3-2b-instruct")
_MAX_TURNS = 3
_UNCACHED_TOKENS = 32  # A cache keeps whole pages, and a template may rewrite the start of the model's turn.


def _tool(name, description, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


# Every request lists the same tools, so that the prompts share their beginning.
TOOLS = [
    _tool("get_temperature", "The temperature in a city now.", city={"type": "string"}),
    _tool("get_order_total", "The total price of an order.", order={"type": "integer"}),
    _tool("count_stock", "How many are in stock.", item={"type": "string"}, size={"enum": ["small", "large"]}),
    _tool("count_unread_mail", "How many unread emails the user has."),
]


@dataclass(frozen=True)
class Loop:
    question: str
    calls: tuple
    """The expected calls: a name, arguments, and the number that the tool returns, which no model can guess."""
    thinking: bool = False
    stream: bool = False
    choice: str = "auto"

    def __str__(self):
        return f"{self.choice}, thinking {'on' if self.thinking else 'off'}, {'streamed' if self.stream else 'whole'}"


def _weather(question, **degrees):
    return Loop(question, tuple(("get_temperature", {"city": city}, value) for city, value in degrees.items()))


def _order(question, number, total):
    return Loop(question.format(number), (("get_order_total", {"order": number}, total),))


def _stock(question, item, size, count):
    return Loop(question.format(f"{size} {item}"), (("count_stock", {"item": item, "size": size}, count),))


def _mail(question, count):
    return Loop(question, (("count_unread_mail", {}, count),))


ONE_CALL = _weather("What is the temperature in Oslo now?", Oslo=17)
TWO_CALLS = _weather("What is the temperature now in Lima, and in Cairo? Look up both.", Lima=19, Cairo=34)
VARIED = [
    _weather("How warm is it in Nairobi right now?", Nairobi=26),
    _order("What is the total of order {}?", 5120, 389),
    _stock("How many of the {} are in stock?", "lamp", "small", 47),
    _mail("How many unread emails do I have?", 63),
    _order("I was charged for order {}. How much was it?", 77, 1240),
    _weather("I land in Tokyo soon. What is the temperature there?", Tokyo=13),
    _mail("Is there any unread mail for me? Give me the count.", 28),
    _stock("A customer wants a {}. How many do we have?", "tent", "large", 36),
    _weather("Which is warmer now, Rome or Madrid? Give both temperatures.", Rome=22, Madrid=31),
    _stock("Check the stock of the {}.", "kettle", "small", 152),
    _order("Look up the price of order number {}.", 90417, 58),
    _weather("Quelle température fait-il à Paris ?", Paris=14),
    _mail("I am back from holiday. How many emails are waiting unread?", 417),
    _weather("Do I need a coat in Dublin? Tell me the temperature.", Dublin=11),
    _stock("Do we still have the {}, and how many?", "backpack", "large", 84),
    _order("My order is #{}. What does it come to?", 3006, 715),
    _weather("Temperature in Denver, please.", Denver=29),
    _mail("Count my unread emails.", 92),
    _order("How much do I owe for order {}?", 641, 273),
    _stock("Give me the inventory count for the {}.", "mirror", "small", 39),
]


@dataclass
class Reply:
    content: str = ""
    reasoning: str = ""
    calls: dict = field(default_factory=dict)
    finish_reason: str | None = None
    usage: dict = field(default_factory=dict)

    def add(self, chunk):
        """Take a whole response, or the next chunk of a stream."""
        if "error" in chunk:
            raise LoopError(f"the server said {chunk['error']}")
        self.usage = chunk.get("usage") or self.usage
        for choice in chunk["choices"]:
            part = choice.get("message") or choice.get("delta") or {}
            self.finish_reason = choice.get("finish_reason") or self.finish_reason
            self.content += part.get("content") or ""
            self.reasoning += part.get("reasoning") or part.get("reasoning_content") or ""
            for index, piece in enumerate(part.get("tool_calls") or ()):
                empty = {"id": piece.get("id"), "type": "function", "function": {"name": "", "arguments": ""}}
                function = self.calls.setdefault(piece.get("index", index), empty)["function"]
                for key in function:
                    function[key] += piece["function"].get(key) or ""

    @property
    def cached_tokens(self):
        return (self.usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)


class LoopError(Exception):
    pass


async def ask(http, body):
    reply = Reply()
    if body["stream"]:
        body = body | {"stream_options": {"include_usage": True}}
    async with http.stream("POST", "/v1/chat/completions", json=body) as response:
        if not response.is_success:
            raise LoopError(f"status {response.status_code}: {(await response.aread()).decode()[:300]}")
        if not body["stream"]:
            reply.add(json.loads(await response.aread()))
            return reply
        async for line in response.aiter_lines():
            if line.startswith("data: {"):
                reply.add(json.loads(line.removeprefix("data: ")))
    return reply


def request(loop, messages, args):
    body = {"messages": messages, "tools": TOOLS, "temperature": 0, "stream": loop.stream}
    body["chat_template_kwargs"] = {"enable_thinking": loop.thinking, "thinking": loop.thinking}
    body["max_tokens"] = args.answer_tokens + args.budget * loop.thinking
    if loop.thinking:
        body["reasoning_budget_tokens"] = args.budget  # llama.cpp's name for it, which Headrace also takes.
    if len(messages) == 1:
        named = {"type": "function", "function": {"name": loop.calls[0][0]}}
        body["tool_choice"] = named if loop.choice == "named" else loop.choice
    return body


def run_tool(loop, function):
    """The number that a call returns. A string may have more words than expected, as in `Oslo, Norway`."""
    try:
        given = json.loads(function["arguments"])
    except ValueError:
        raise LoopError(f"the arguments are not JSON: {function}") from None
    for name, wanted, result in loop.calls:
        is_alike = name == function["name"] and isinstance(given, dict) and given.keys() == wanted.keys()
        if is_alike and all(_fits(given[key], value) for key, value in wanted.items()):
            return result
    raise LoopError(f"a wrong call: {function}")


def _fits(given, wanted):
    return wanted.lower() in given.lower() if type(given) is type(wanted) is str else given == wanted


async def run_loop(http, loop, args):
    """Return each turn's reply, or raise `LoopError`."""
    messages, replies = [{"role": "user", "content": loop.question}], []
    while len(replies) < _MAX_TURNS:
        replies.append(reply := await ask(http, request(loop, messages, args)))
        if reply.finish_reason != "tool_calls":
            break
        calls = list(reply.calls.values())
        messages.append({"role": "assistant", "content": reply.content, "tool_calls": calls})
        messages[-1] |= {"reasoning_content": reply.reasoning} if reply.reasoning else {}
        for call in calls:
            result = json.dumps({"result": run_tool(loop, call["function"])})
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
    if len(replies) == 1 or reply.finish_reason != "stop":
        raise LoopError(f"turn {len(replies)} ended with {reply.finish_reason}: {reply.content[:200]!a}")
    if '"result"' in reply.content:
        raise LoopError(f"the answer only copies a result: {reply.content[:200]!a}")
    if not {str(result) for *_, result in loop.calls} <= set(re.findall(r"\d+", reply.content.replace(",", ""))):
        raise LoopError(f"the answer lacks a result: {reply.content[:200]!a}")
    return replies


def thinks_as_asked(loop, replies):
    if any(reply.reasoning for reply in replies) != loop.thinking:
        raise LoopError("no reasoning" if loop.thinking else "it reasoned")


def calls_in_one_turn(loop, replies):
    if len(replies[0].calls) != len(loop.calls):
        raise LoopError(f"the first turn had {len(replies[0].calls)} calls")


def reuses_the_first_turn(_loop, replies):
    first, second = replies[:2]
    if second.cached_tokens < max(first.usage["prompt_tokens"] - _UNCACHED_TOKENS, first.cached_tokens + 1):
        raise LoopError(f"{second.cached_tokens} tokens were cached, after a prompt of {first.usage['prompt_tokens']}")


def checks():
    """Each is a claim, a loop, and a further test of its replies."""
    for choice, thinking, stream in product(("auto", "required", "named"), (False, True), (False, True)):
        loop = replace(ONE_CALL, choice=choice, thinking=thinking, stream=stream)
        yield str(loop), loop, thinks_as_asked
    yield "two calls in one turn", replace(TWO_CALLS, stream=True), calls_in_one_turn
    # No other request has this question, and it is longer than the tokens that may stay uncached.
    start = f"This is trip {secrets.randbelow(10**6)}. " + "I am packing my bag for a long walk by the sea. " * 4
    loop = replace(ONE_CALL, question=start + ONE_CALL.question, choice="required")
    yield "the second turn hits the cache", loop, reuses_the_first_turn


def varied_loops():
    for index, loop in enumerate(VARIED):
        yield loop.question, replace(loop, thinking=index % 5 == 4, stream=index % 2 == 1), None


async def count_passes(url, cases, args):
    passed, slots = [], anyio.Semaphore(args.concurrency)

    async def run(claim, loop, further):
        try:
            async with slots:
                replies = await run_loop(http, loop, args)
            if further:
                further(loop, replies)
        except (LoopError, httpx2.TransportError) as error:
            print("  FAILED", f"{claim}: {error!s}", flush=True)
        else:
            passed.append(claim)
            print("  ok    ", f"{claim}: {replies[-1].content[:80]!a}", flush=True)

    # A connection for each request, because llama.cpp closes it after a streamed answer.
    limits = httpx2.Limits(max_connections=None, max_keepalive_connections=0)
    async with httpx2.AsyncClient(base_url=url, timeout=900, trust_env=False, limits=limits) as http:
        # One request reads the shared beginning first, or each of the concurrent ones would.
        for thinking in sorted({loop.thinking for _, loop, _ in cases}):
            body = request(replace(ONE_CALL, thinking=thinking), [{"role": "user", "content": "Hi"}], args)
            await http.post("/v1/chat/completions", json=body | {"max_tokens": 1})
        async with anyio.create_task_group() as tasks:
            for case in cases:
                tasks.start_soon(run, *case)
    return len(passed)


def measure(label, starting, args):
    """Whether every check passed."""
    print(label, flush=True)
    parts, complete = {"checks": list(checks()), "loops": list(varied_loops())}, True
    with starting as server:
        for part in [args.only] if args.only else parts:
            passed = anyio.run(count_passes, server.url, parts[part], args)
            print(f"{label}: {passed} of {len(parts[part])} {part} passed", flush=True)
            complete &= part == "loops" or passed == len(parts[part])
    return complete


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `headrace up`.", allow_abbrev=False)
    parser.add_argument("--model", action="append", help=f"repeatable; by default {' and '.join(MODELS)}, in int4")
    parser.add_argument("--url", help="use this running server, Headrace or another, and start none")
    parser.add_argument("--llama-cpp", nargs=2, metavar=("PROGRAM", "GGUF"), help="start llama-server, not Headrace")
    parser.add_argument("--only", choices=("checks", "loops"))
    parser.add_argument("--concurrency", type=int, default=16)
    parser.add_argument("--budget", type=int, default=384, help="the most tokens of reasoning in a turn")
    parser.add_argument("--answer-tokens", type=int, default=256, help="the most tokens of calls or answer in a turn")
    args, flags = parser.parse_known_args()
    if args.url:
        starts = {args.url: servers.elsewhere(args.url)}
    elif args.llama_cpp:
        starts = {"llama.cpp": servers.llama_cpp(*args.llama_cpp)}
    else:
        flags = flags if args.model else ["--quantization", "int4", *flags]
        starts = {model: servers.headrace(*flags, model=model) for model in args.model or MODELS}
    outcomes = [measure(label, starting, args) for label, starting in starts.items()]
    sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()
