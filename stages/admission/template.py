"""Renders a request's messages through the model's chat template, in transformers' sandbox."""

import logging
import re
from typing import Any

from jinja2 import TemplateSyntaxError

from ...parsers.output_format import OutputFormat
from ...schemas.errors import SetupError, invalid_request
from ...schemas.request import ChatMessage, Request
from ..checkpoint import Checkpoint
from .escaping import BREAK, Escaper
from .history import Shaped, list_tools, shape_history
from .sandbox import compile_template
from .thinking import thinking_variables

log = logging.getLogger(__name__)

_CONTINUE_HERE = BREAK[::-1]
_RESERVED = {
    *("messages", "conversations", "tools", "chat_template"),
    *("add_generation_prompt", "continue_final_message", "return_assistant_tokens_mask"),
}


class ChatTemplate:
    def __init__(self, checkpoint: Checkpoint, output_format: OutputFormat) -> None:
        self._sources = checkpoint.chat_templates
        self._special_tokens = checkpoint.special_tokens
        self._tool_format = output_format.tools
        self._family = output_format.reasoning_name
        self._escaper = Escaper(output_format.vocabulary)
        # Reasoning markers stay tokens in a continued message, so that it can open or close reasoning.
        markers = output_format.reasoning.markers if output_format.reasoning else ()
        self._prefill_escaper = Escaper(output_format.vocabulary, spared=markers)
        self.header = self._find_header()
        """What the template writes to begin the model's turn. Empty if that could not be found out."""

    def render(self, request: Request, messages: list[ChatMessage]) -> tuple[str, int]:
        """Return the prompt, with `BREAK` in it, and how many of its last characters are the continued message."""
        offered = request.tools if request.tool_choice != "none" else []
        source = (self._sources.get("tool_use") if offered else None) or self._sources.get("default")
        if source is None:
            raise invalid_request("This model has no chat template. Send a raw `prompt` instead.", "messages")
        if reserved := sorted(_RESERVED & request.chat_template_kwargs.keys()):
            param = f"chat_template_kwargs.{reserved[0]}"
            raise invalid_request(f"`{param}` is set by the server.", param)
        variables = thinking_variables(request, self._family) | self._escaper.escape(request.chat_template_kwargs)
        shaped = shape_history(messages, source, self._tool_format)
        try:
            history = self._escaper.escape(shaped)
        except RecursionError:
            raise invalid_request("The `arguments` of a call in `messages` nest too deeply.", "messages") from None
        prefill = ""
        if request.continue_final_message:
            prefill = self._prefill_escaper.escape(_prefill(shaped[-1]))
            history[-1]["content"] = prefill + _CONTINUE_HERE
        tools = [tool.model_dump(exclude_none=True) for tool in offered]
        if "tool.description" in source:  # Such a template fails on a tool that has no description.
            for tool in tools:
                tool["function"].setdefault("description", "")
        tools = self._escaper.escape(tools)
        has_place = bool(re.search(r"\btools\b", source))
        if tools and not has_place and self._tool_format and self._tool_format.listed_in_system:
            history, has_place = list_tools(history, tools, self._tool_format), "tool_calls" in source
        try:
            text = self._run(source, history, not request.continue_final_message, tools, variables)
        except Exception as error:  # noqa: BLE001 - A template is a program, and can raise anything.
            log.info("the chat template raised %s", type(error).__name__)  # The error's text may quote the prompt.
            message = "The model's chat template refuses this request. Check the order of the roles in `messages`, "
            raise invalid_request(message + "and `tools` and `chat_template_kwargs` if given.", "messages") from None
        if offered and not (has_place and offered[0].function.name in text):
            message = "This model's chat template has no place for tools. Its operator can give it one that has, with "
            raise invalid_request(message + "--chat-template.", "tools")
        if request.continue_final_message:
            text, found, _ = text.partition(_CONTINUE_HERE)
            if not found:
                raise invalid_request("This model's chat template drops the final message.", "continue_final_message")
        # A template may drop the start of the message, such as its finished reasoning.
        return text, _shared_end(text, prefill)

    def _run(
        self, source: str, history: list[Shaped], begin_turn: bool, tools: list[Shaped], variables: dict[str, Any]
    ) -> str:
        fixed = {"messages": history, "tools": tools or None, "add_generation_prompt": begin_turn}
        return compile_template(source).render({"documents": None} | self._special_tokens | variables | fixed)

    def _find_header(self) -> str:
        probe = [{"role": "user", "content": _CONTINUE_HERE}]
        try:
            for source in self._sources.values():
                compile_template(source)
            return self._run(self._sources["default"], probe, True, [], {}).rpartition(_CONTINUE_HERE)[2]
        except TemplateSyntaxError as error:
            raise SetupError(f"the chat template is not valid Jinja: line {error.lineno}: {error.message}") from None
        except Exception:  # noqa: BLE001 - There may be no template, or it may refuse the probe. Neither is fatal.
            return ""


def _shared_end(one: str, other: str) -> int:
    pairs = enumerate(zip(reversed(one), reversed(other), strict=False))
    return next((length for length, (left, right) in pairs if left != right), min(len(one), len(other)))


def _prefill(message: Shaped) -> str:
    if message["role"] != "assistant" or "tool_calls" in message or not isinstance(message["content"], str):
        text = "`continue_final_message` needs a last message from the assistant, with text and no tool calls."
        raise invalid_request(text, "continue_final_message")
    return message["content"]
