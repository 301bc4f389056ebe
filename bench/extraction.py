"""Extraction from generated documents whose right values are known: `headrace extract`'s request, beside llama.cpp.

Both get the same prompt, schema and limit on tokens. Some documents lack a value, or give two, or run long.
"""

import argparse
import json
import random
import sys
import time
from statistics import mean

import anyio
import httpx2
import servers
from driver import print_table

from headrace.pipeline.extract.runner import DEFAULTS, INSTRUCTION, with_document
from headrace.schemas.request import parse_request
from headrace.stages.admission.finishing import with_schema_in_prompt

_NAMES = ["Nora Haddad", "Ivan Mensah", "Sara Kowalski", "Ken Alvarez", "Lena Rossi", "Hugo Banerjee", "Amy Dubois"]
_CITIES = ["Vienna", "Seoul", "Austin", "Dublin", "Lima", "Cairo", "Bergen"]
_EXTRAS = ["a cot", "late checkout", "a quiet room", "airport pickup", "extra towels", "a parking space", "a sea view"]


def _field(kind, description):
    return {"type": [kind, "null"], "description": f"{description} Null if the message does not say."}


_PROPERTIES = {
    "guest": _field("string", "The full name of the person who will stay."),
    "city": _field("string", "The hotel's city."),
    "booking": _field("integer", "The booking number."),
    "nights": _field("integer", "How many nights."),
    "adults": _field("integer", "How many adults."),
    "extras": {"type": "array", "items": {"type": "string"}, "description": "What else the guest asks for."},
}
SCHEMA = {"type": "object", "properties": _PROPERTIES, "required": list(_PROPERTIES)}


def make_document(rng):
    """Each value is stated plainly, stated beside a distractor, or missing."""
    (guest, friend), (city, home) = rng.sample(_NAMES, 2), rng.sample(_CITIES, 2)
    number, other, nights, adults, day = (
        *rng.sample(range(10_000, 99_999), 2),
        rng.randint(2, 9),
        rng.randint(2, 4),
        rng.randint(1, 19),
    )
    ways = {
        "guest": (
            guest,
            f"This is {guest}.",
            f"{friend} here, writing for my aunt {guest}.",
            f"Your clerk {friend} was kind.",
        ),
        "city": (
            city,
            f"The hotel is in {city}.",
            f"The flight from {home} lands in {city}.",
            f"I am writing from {home}.",
        ),
        "booking": (
            number,
            f"The booking number is {number}.",
            f"It is {number}, not {other}.",
            f"Call me on {other}.",
        ),
        "nights": (
            nights,
            f"It is for {nights} nights.",
            f"Check-in is on May {day}, and check-out on May {day + nights}.",
            f"Arrival is on May {day}.",
        ),
        "adults": (
            adults,
            f"There are {adults} adults.",
            f"There are {adults + 2} of us, two being children.",
            "There is also a dog.",
        ),
    }
    truth, sentences = {}, []
    for name, (value, *wordings) in ways.items():
        way = rng.choices(range(3), (2, 1, 1))[0]
        truth[name] = None if way == 2 else value
        sentences.append(wordings[way])
    rng.shuffle(sentences)
    return " ".join([*sentences, f"Please arrange {', '.join(rng.sample(_EXTRAS, rng.randint(1, 7)))}."]), truth


def bodies_for(documents, max_tokens):
    """Ours, and the same prompt without the fields that llama.cpp lacks."""
    base = {"messages": [{"role": "system", "content": INSTRUCTION}], "max_tokens": max_tokens, "temperature": 0}
    base |= {"json_schema": SCHEMA, "chat_template_kwargs": {"enable_thinking": False}}
    shown = with_schema_in_prompt(parse_request(json.dumps(base | {"schema_in_prompt": True}).encode()))
    theirs = base | {"messages": [{"role": "system", "content": shown.messages[0].content}]}
    theirs["response_format"] = {
        "type": "json_schema",
        "json_schema": {"name": "answer", "schema": theirs.pop("json_schema")},
    }
    return [[with_document(body, text) for text, _ in documents] for body in (DEFAULTS | base, theirs)]


async def ask_all(url, bodies):
    choices = [None] * len(bodies)

    async def work(shared):
        for at, body in shared:
            choices[at] = (await http.post("/v1/chat/completions", json=body)).raise_for_status().json()["choices"][0]

    async with httpx2.AsyncClient(base_url=url, timeout=None, trust_env=False) as http:
        await work([(0, bodies[0])])  # It warms the server, and leaves the instruction in its cache.
        started, shared = time.perf_counter(), iter(list(enumerate(bodies))[1:])
        async with anyio.create_task_group() as tasks:
            for _ in range(16):
                tasks.start_soon(work, shared)
    return choices[1:], time.perf_counter() - started


def score(name, choices, seconds, truths):
    usable, marks = 0, []
    for choice, truth in zip(choices, truths, strict=True):
        try:
            answer = json.loads(choice["message"]["content"])
        except ValueError:
            marks += [(False, None)] * len(truth)
            continue
        usable += 1
        marks += [(answer[key] == value, choice.get("confidence", {}).get(f"/{key}")) for key, value in truth.items()]
    right, wrong = (
        [figure for is_right, figure in marks if is_right == wanted and figure is not None] for wanted in (True, False)
    )
    pairs = [(a > b) + (a == b) / 2 for a in right for b in wrong]
    area = f"{sum(pairs) / len(pairs):.2f} ({len(right)} right, {len(wrong)} wrong)" if pairs else ""
    shares = usable / len(choices), sum(is_right for is_right, _ in marks) / len(marks)
    return name, *(f"{share:.0%}" for share in shares), f"{60 * usable / seconds:.1f}", area


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True, metavar="FILE.gguf")
    parser.add_argument("--llama-server", metavar="PATH")
    parser.add_argument("--documents", type=int, default=48)
    parser.add_argument("--max-tokens", type=int, default=72)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rng = random.Random(args.seed)
    documents = [make_document(rng) for _ in range(args.documents + 1)]
    ours, theirs = bodies_for(documents, args.max_tokens)
    truths, passes = [truth for _, truth in documents[1:]], {True: [], False: []}
    with servers.headrace(model=args.model) as server:
        # With confidence, without, without and with, so that a drift in the machine's speed favours neither.
        for number, rates in enumerate((True, False, False, True)):
            bodies = [each | {"field_confidence": rates, "cache_salt": str(number)} for each in ours]
            passes[rates].append(anyio.run(ask_all, server.url, bodies))
    rows = [
        score(name, passes[rates][0][0], mean(seconds for _, seconds in passes[rates]), truths)
        for name, rates in (("Headrace", True), ("Headrace, no confidence", False))
    ]
    print(*rows, file=sys.stderr)
    if args.llama_server:
        with servers.llama_cpp(args.llama_server, args.model) as server:
            rows.append(score("llama.cpp", *anyio.run(ask_all, server.url, theirs), truths))
    print_table(["Server", "Usable rows", "Fields right", "Usable rows a minute", "Area under the ROC curve"], rows)


if __name__ == "__main__":
    main()
