"""The fields that help an extraction finish: what each needs of the rest of a request, and the schema in the prompt."""

from ...schemas.errors import invalid_request
from ...schemas.messages import ChatMessage
from ...schemas.request import Request
from .history import text_of


def check_finishing(request: Request, *, has_tools: bool) -> None:
    has_schema = request.constraint is not None and request.constraint.kind == "json"
    is_free = request.constraint is None and not has_tools
    needs_a_schema_alone = {
        "on_length": request.on_length == "close" and not is_free,
        "repetition_detection": request.repetition and not is_free,
        "field_confidence": request.field_confidence,
    }
    for param, is_asked in needs_a_schema_alone.items():
        if is_asked and (has_tools or not has_schema):
            raise invalid_request(f"`{param}` needs an answer under a JSON schema, and no tools to call.", param)
        if is_asked and request.logprobs and param != "field_confidence":
            raise invalid_request(f"`{param}` may write text that has no `logprobs`. Give one.", param)
    if request.schema_in_prompt and not (has_schema and request.messages):
        raise invalid_request("`schema_in_prompt` needs a JSON schema and `messages`.", "schema_in_prompt")


def with_schema_in_prompt(request: Request) -> Request:
    """The schema ends the system message. That comes before any document, so the prefix cache shares it."""
    if not (request.schema_in_prompt and request.constraint and request.messages):
        return request
    first, *others = request.messages
    shown = f"Answer with JSON that fits this schema:\n{request.constraint.source}"
    if first.role in ("system", "developer"):
        messages = [first.model_copy(update={"content": f"{text_of(first)}\n\n{shown}"}), *others]
    else:
        messages = [ChatMessage(role="system", content=shown), first, *others]
    return request.model_copy(update={"messages": messages})
