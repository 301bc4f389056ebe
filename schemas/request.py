"""The request body: OpenAI's chat-completions body, checked strictly and with other servers' aliases accepted."""

import json
import math
import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationError, model_validator

from .aliases import CONSTRAINT_ALIASES, respell, take_constraint, take_thinking_budget
from .errors import RequestError, invalid_request
from .fields import CHAT, screen, unknown_field
from .grammar import Constraint, JsonLayout
from .job import Repetition
from .limits import check_counts, check_parts
from .messages import AllowedTools, AllowedToolsChoice, Body, ChatMessage, FunctionName, NamedToolChoice, ToolDefinition

MAX_METADATA_BYTES = 16 * 1024
MAX_JSON_DEPTH = 200

_LARGEST_EXACT_FLOAT = 2**53
_SURROGATE = re.compile("[\ud800-\udfff]")

Count = Annotated[int, Field(ge=0, lt=2**31)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Penalty = Annotated[float, Field(ge=-2, le=2)]


class RepetitionDetection(Body):
    """vLLM's fields. A `max_pattern_size` of 0 turns it off."""

    max_pattern_size: Annotated[int, Field(ge=0, le=1024)] = 0
    min_pattern_size: Annotated[int, Field(ge=0, le=1024)] = 0
    min_count: Annotated[int, Field(ge=0, le=1024)] = 0

    @model_validator(mode="after")
    def _fields_agree(self) -> Self:
        if self.min_pattern_size > self.max_pattern_size:
            raise ValueError("has a `min_pattern_size` above its `max_pattern_size`")
        if self.max_pattern_size and self.min_count < 2:
            raise ValueError("needs a `min_count` of 2 or more")
        return self


class Request(Body):
    model: str | None = None
    messages: Annotated[list[ChatMessage], Field(min_length=1, fail_fast=True)] | None = None
    prompt: Annotated[str, Field(min_length=1)] | Annotated[list[Count], Field(min_length=1, fail_fast=True)] | None = (
        None
    )
    chat_template_kwargs: dict[str, Any] = {}
    documents: list[dict[str, Any]] = []
    continue_final_message: bool = False
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: Literal[-1] | Annotated[Count, Field(ge=1)] | None = None
    cache_salt: Annotated[str, Field(max_length=1024)] = ""

    max_tokens: Annotated[Count, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[Count, Field(ge=1)] | None = None
    fit_max_tokens: bool = False
    min_tokens: Count = 0
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    logit_bias: Annotated[
        dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]],
        Field(max_length=1024),
    ] = {}
    stop: Annotated[list[Annotated[str, Field(min_length=1, max_length=256)]], Field(max_length=32)] = []
    stop_token_ids: Annotated[list[Count], Field(max_length=256)] = []
    ignore_eos: bool = False
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=20)] | None = None
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True

    json_layout: JsonLayout = "spaced"
    tools: Annotated[list[ToolDefinition], Field(max_length=256)] = []
    tool_choice: Literal["none", "auto", "required"] | NamedToolChoice | AllowedToolsChoice = "auto"
    parallel_tool_calls: bool = True

    thinking_token_budget: Count | None = None
    min_answer_tokens: Count | None = None
    reasoning_effort: Effort | None = None
    include_reasoning: bool = True

    on_length: Literal["cut", "close"] = "cut"
    repetition_detection: RepetitionDetection | None = None
    field_confidence: bool = False
    schema_in_prompt: bool = False

    priority: int = 0
    timeout_s: Annotated[float, Field(gt=0)] | None = None
    data_parallel_rank: Count | None = None
    metadata: dict[str, Any] | None = None
    stream: bool = True

    _constraint: Constraint | None = None
    _begins_turn: bool = True

    @property
    def begins_turn(self) -> bool:
        """Whether the prompt ends with the start of the model's turn. Only one that is merely counted may not."""
        return self._begins_turn

    def without_turn(self) -> Self:
        copy = self.model_copy()
        copy._begins_turn = False
        return copy

    @property
    def constraint(self) -> Constraint | None:
        """The answer's constraint, under whichever alias it came."""
        return self._constraint

    @property
    def repetition(self) -> Repetition | None:
        asked = self.repetition_detection
        return Repetition(**dict(asked)) if asked and asked.max_pattern_size else None

    @property
    def token_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    @model_validator(mode="after")
    def _fields_agree(self) -> Self:
        if self.messages is None and self.prompt is None:
            raise invalid_request("Give `messages` or `prompt`.", "messages")
        if self.messages is not None and self.prompt is not None:
            raise invalid_request("Give `messages` or `prompt`, not both.", "prompt")
        if self.messages is not None and self.add_special_tokens:
            raise invalid_request("`add_special_tokens` must be false: the template adds them.", "add_special_tokens")
        if self.max_tokens and self.max_completion_tokens and self.max_tokens != self.max_completion_tokens:
            raise invalid_request("`max_tokens` and `max_completion_tokens` differ. Give one.", "max_tokens")
        if self.token_limit and self.min_tokens > self.token_limit:
            raise invalid_request("`min_tokens` is above `max_tokens`.", "min_tokens")
        if self.top_logprobs and not self.logprobs:
            raise invalid_request("`top_logprobs` needs `logprobs: true`.", "top_logprobs")
        if self.metadata and len(json.dumps(self.metadata, ensure_ascii=False).encode()) > MAX_METADATA_BYTES:
            raise RequestError("too_large", "admission", f"`metadata` is over {MAX_METADATA_BYTES} bytes.", "metadata")
        return self


def parse_request(body: bytes) -> Request:
    """Read a request, or raise a `RequestError` that names the field to change."""
    check_counts(fields := load_body(body))
    respell(fields := screen(fields, CHAT))
    _take_generation_prompt(fields)
    if isinstance(fields.get("stop"), str):
        fields["stop"] = [fields["stop"]]
    _nest_allowed_tools(fields)
    take_thinking_budget(fields)
    constraint = take_constraint(fields)
    try:
        request = Request.model_validate(fields)
    except ValidationError as error:
        raise _explain(error) from None
    if constraint is not None:
        request._constraint = constraint.model_copy(update={"layout": request.json_layout})
    return request


def _take_generation_prompt(fields: dict[str, Any]) -> None:
    """vLLM takes `continue_final_message` only beside `add_generation_prompt: false`, so its callers send both."""
    name, implied = "add_generation_prompt", not fields.get("continue_final_message")
    if fields.pop(name, implied) is not implied:
        raise invalid_request(f"`{name}` can only be the opposite of `continue_final_message`.", name)


def _nest_allowed_tools(fields: dict[str, Any]) -> None:
    """The Responses API writes an `allowed_tools` choice without the inner objects, and some clients send that here."""
    match fields.get("tool_choice"):
        case {"type": "allowed_tools", "tools": list(tools), **others} if "allowed_tools" not in others:
            named = [
                {"function": {"name": each["name"]}} if type(each) is dict and "name" in each else each
                for each in tools
            ]
            fields["tool_choice"] = {"type": "allowed_tools", "allowed_tools": others | {"tools": named}}


def load_body(body: bytes) -> dict[str, Any]:
    """Read a body as one JSON object that every later step can store again."""
    check_parts(body)
    try:
        fields = json.loads(body, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        raise invalid_request(f"The body is not JSON: see line {error.lineno}, column {error.colno}.") from None
    except RecursionError:
        raise invalid_request(f"The body nests deeper than {MAX_JSON_DEPTH} levels.") from None
    except ValueError:
        raise invalid_request("The body is not JSON in UTF-8 with numbers of a usable size.") from None
    if not isinstance(fields, dict):
        raise invalid_request("The body must be a JSON object.")
    for name, value in fields.items():
        _check_storable(name, value)
        # JSON does not tell 100.0 from 100, and a data frame with a gap in a column writes the first.
        if isinstance(value, float) and value.is_integer() and abs(value) <= _LARGEST_EXACT_FLOAT:
            fields[name] = int(value)
    return fields


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    # The first of two values would otherwise be ignored without a word.
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if fields.setdefault(name, value) != value and value == value:  # NaN gets its own message.
            raise invalid_request(f"`{name}` stands twice in one object, with different values.", name)
    return fields


def _check_storable(name: str, value: Any) -> None:
    level: list[Any] = [name, value]
    for _ in range(MAX_JSON_DEPTH):
        below: list[Any] = []
        for item in level:
            if isinstance(item, dict):
                below += item
                below += item.values()
            elif isinstance(item, list):
                below += item
            elif isinstance(item, str) and _SURROGATE.search(item):
                raise invalid_request(f"`{name}` holds half of a UTF-16 surrogate pair, which is not text.", name)
            elif isinstance(item, float) and not math.isfinite(item):
                raise invalid_request(f"`{name}` holds a number that is not finite.", name)
        if not below:
            return
        level = below
    message = f"`{name}` nests deeper than {MAX_JSON_DEPTH} levels."
    if name in CONSTRAINT_ALIASES or name == "tools":
        raise RequestError("grammar_too_complex", "admission", message, name)
    raise invalid_request(message, name)


_WANTED = {
    "missing": "is required",
    "none_required": "is not supported. Give text, or `tool_calls`",
    "value_error": "{error}",
    "string_type": "must be a string",
    "int_type": "must be an integer",
    "float_type": "must be a number",
    "bool_type": "must be true or false",
    "list_type": "must be a list",
    "dict_type": "must be an object",
    "model_type": "must be an object",
    "literal_error": "must be {expected}",
    "greater_than": "must be above {gt}",
    "greater_than_equal": "must be at least {ge}",
    "less_than": "must be below {lt}",
    "less_than_equal": "must be at most {le}",
    "too_short": "must not be empty",
    "string_too_short": "must not be empty",
    "too_long": "must have at most {max_length} items",
    "string_too_long": "must have at most {max_length} characters",
    "string_pattern_mismatch": "must match {pattern}",
}
# Pydantic puts the name of a union's branch in the path.
_BRANCH = re.compile(r"str|constrained-(str|int)|NamedToolChoice|AllowedToolsChoice|\[key\]|[a-z-]+\[.*\]")
_MODEL_OF: dict[str, type[Body]] = {
    "repetition_detection": RepetitionDetection,
    "tool_choice": NamedToolChoice,
    "tool_choice.function": FunctionName,
    "tool_choice.allowed_tools": AllowedTools,
    "tool_choice.allowed_tools.tools": NamedToolChoice,
    "tool_choice.allowed_tools.tools.function": FunctionName,
}


def _explain(error: ValidationError) -> RequestError:
    problems = error.errors(include_url=False, include_input=False)
    # Of a union's branches, the one that got furthest is the one that the author meant.
    first_field = problems[0]["loc"][:1]
    problem = max(
        (each for each in problems if each["loc"][:1] == first_field),
        key=lambda each: (len(each["loc"]), not each["type"].endswith("_type")),
    )
    unknown = problem["type"] == "extra_forbidden"
    *parents, last = problem["loc"]
    steps = [step for step in parents if not _BRANCH.fullmatch(str(step))]
    if unknown or not _BRANCH.fullmatch(str(last)):
        steps.append(last)
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps).removeprefix(".")
    if unknown:
        owners = [step for step in steps[:-1] if isinstance(step, str)]
        return unknown_field(param, _MODEL_OF.get(".".join(owners), Request).model_fields)
    wanted = _WANTED.get(problem["type"], "has a wrong value").format(**problem.get("ctx", {}))
    return invalid_request(f"`{param}` {wanted}.", param)


def metadata_of(body: bytes) -> dict[str, Any] | None:
    """The `metadata` of a body that failed validation, where it is usable, so that the result can still echo it."""
    try:
        return Request(prompt="-", metadata=load_body(body).get("metadata")).metadata
    except (RequestError, ValidationError):
        return None
