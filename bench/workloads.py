"""The requests that the benchmarks send. Another seed gives other prompts, so no run is served from an earlier one."""

import json
import random
from dataclasses import dataclass, field

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NAMES = ("solo", "document", "chat", "extract-solo", "extract")

_SUBJECTS = ["volcanoes", "maps", "wool", "radio", "canals", "owls", "paper", "clocks", "salt", "opera", "kites", "tea"]
_GUESTS = ["Nora Haddad", "Ivan Mensah", "Sara Kowalski", "Ken Alvarez", "Lena Rossi", "Hugo Banerjee", "Amy Dubois"]
_CITIES = ["Vienna", "Seoul", "Austin", "Dublin", "Lima", "Cairo", "Bergen"]
_ROOMS = ["single room", "double room", "family suite", "garden cabin", "studio"]
_WISHES = ["I need to cancel it", "I want to change the dates", "I would like a larger room", "I need an invoice"]


def _record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


BOOKING = _record(
    guest_name={"type": "string", "maxLength": 40},
    hotel_city={"type": "string", "maxLength": 30},
    booking=_record(
        booking_number={"type": "integer", "minimum": 0, "maximum": 99999},
        room_type={"type": "string", "maxLength": 30},
        nights={"type": "integer", "minimum": 1, "maximum": 30},
    ),
    request_category={"enum": ["cancel_booking", "change_dates", "room_upgrade", "invoice_copy"]},
    breakfast_included={"type": "boolean"},
)


@dataclass(frozen=True)
class Case:
    body: dict
    facts: dict = field(default_factory=dict)
    """What a right answer holds, by the path of its field."""


@dataclass(frozen=True)
class Workload:
    streams: int
    warm_up: Case
    cases: list[Case]
    rates_prompts: bool = False
    """Whether its rate is of prompt tokens, over the time to the first token."""


def make_workload(name, seed, *, streams=None, count=None, short=False):
    """`short` sends a third of the requests, for a model of billions of weights."""
    chance = random.Random(f"{name}/{seed}")
    streams = streams or (16 if name in ("chat", "extract") else 1)
    count = count or max(8, 3 * streams) // (3 if short else 1)
    desk = chance.randrange(10**6)
    if name.startswith("extract"):
        return Workload(streams, booking(chance, desk), [booking(chance, desk) for _ in range(count)])
    shape = {"tokens": 8, "notes": 120} if name == "document" else {}
    cases = [essay(chance, **shape) for _ in range(count)]
    return Workload(streams, essay(chance, tokens=8), cases, rates_prompts=name == "document")


def essay(chance, *, tokens=64, notes=0):
    """Free text of a fixed length. Each of the `notes` adds about ten tokens to the prompt."""
    first, second = chance.sample(_SUBJECTS, 2)
    prompt = f"Article {chance.randrange(10**6)}. Explain in depth what {first} and {second} have in common, and why."
    for _ in range(notes):
        prompt += f" {chance.choice(_GUESTS)} studied {chance.choice(_SUBJECTS)} in {chance.choice(_CITIES)}."
    return Case({"messages": [_said("user", prompt)], "max_tokens": tokens, "ignore_eos": True, "temperature": 0})


def booking(chance, desk):
    """A guest's message, under a long instruction that all requests of one desk share."""
    guest, city, number = chance.choice(_GUESTS), chance.choice(_CITIES), chance.randrange(10_000, 100_000)
    instruction = (
        f"You work at reservations desk {desk}. Turn each guest's message into one record, with every name, city and "
        f"number spelled as the guest did. Reply with nothing but JSON that fits this schema:\n{json.dumps(BOOKING)}"
    )
    message = (
        f"Good morning, my name is {guest} and I am staying at your hotel in {city}. My booking number is {number}. "
        f"It is a {chance.choice(_ROOMS)} for {chance.randint(2, 9)} nights, {chance.choice(['with', 'without'])} "
        f"breakfast, and {chance.choice(_WISHES)}."
    )
    body = {
        "messages": [_said("system", instruction), _said("user", message)],
        "response_format": {"type": "json_schema", "json_schema": {"name": "booking", "schema": BOOKING}},
        "max_tokens": 200,
        "temperature": 0,
    }
    return Case(body, {("guest_name",): guest, ("hotel_city",): city, ("booking", "booking_number"): number})


def _said(role, content):
    return {"role": role, "content": content}
