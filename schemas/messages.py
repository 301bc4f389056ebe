"""A request's messages and tools. Unknown keys in them are ignored, since clients send back what they were given."""

import difflib
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

_TEXT_KINDS = {"input_text": "text", "output_text": "text", "refusal": "refusal"}


class Body(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _null_means_absent(cls, fields: Any) -> Any:
        return {name: value for name, value in fields.items() if value is not None} if type(fields) is dict else fields


class _Lenient(Body):
    model_config = ConfigDict(extra="ignore")


class TextPart(_Lenient):
    type: Literal["text"]
    text: str

    @model_validator(mode="before")
    @classmethod
    def _as_text(cls, part: Any) -> Any:
        match part:
            case str():
                return {"type": "text", "text": part}
            case {"type": str(kind)} if kind in _TEXT_KINDS:
                return {"type": "text", "text": part.get(_TEXT_KINDS[kind])}
        return part


class CalledFunction(_Lenient):
    name: str
    arguments: str | dict[str, Any] = "{}"


class PastToolCall(_Lenient):
    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


class ChatMessage(_Lenient):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[TextPart], Field(fail_fast=True)] | None = None
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: Annotated[list[PastToolCall], Field(fail_fast=True)] | None = None
    tool_call_id: str | None = None
    refusal: str | None = Field(None, exclude=True)
    # These are refused by name, because to ignore them would drop a part of the conversation.
    audio: None = Field(None, exclude=True)
    function_call: None = Field(None, exclude=True)

    @model_validator(mode="before")
    @classmethod
    def _take_thinking_parts(cls, fields: Any) -> Any:
        """vLLM and LiteLLM may send an assistant's reasoning as parts of its content."""
        match fields:
            case {"role": "assistant", "content": list(parts)} if thoughts := list(filter(_is_thinking, parts)):
                reasoning = fields.get("reasoning") or "".join(each["thinking"] for each in thoughts)
                return fields | {"content": [each for each in parts if not _is_thinking(each)], "reasoning": reasoning}
        return fields


def _is_thinking(part: Any) -> bool:
    return type(part) is dict and part.get("type") == "thinking" and type(part.get("thinking")) is str


class FunctionDefinition(_Lenient):
    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _keep_the_schema(cls, fields: Any) -> Any:
        if type(fields) is dict and (name := misplaced_schema(fields)):
            raise ValueError(f"has `{name}`, where the schema belongs in `parameters`")
        return fields


def misplaced_schema(function: dict[str, Any]) -> str | None:
    """The key of a schema under another name than `parameters`. Ignored, it would leave the tool no arguments."""
    if function.get("parameters") is not None:
        return None
    names = [name[:64] for name, value in function.items() if type(value) is dict and name != "output_schema"][:16]
    meant = ("parameters", "input_schema", "schema")
    return next((found for each in meant for found in difflib.get_close_matches(each, names, n=1, cutoff=0.8)), None)


class ToolDefinition(_Lenient):
    type: Literal["function"] = "function"
    function: FunctionDefinition


class FunctionName(Body):
    name: str


class NamedToolChoice(Body):
    type: Literal["function"] = "function"
    function: FunctionName


class AllowedTools(Body):
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[list[NamedToolChoice], Field(max_length=256)]


class AllowedToolsChoice(Body):
    """Limits which tools may be called. All of them stay in the prompt, so its prefix stays cached."""

    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools
