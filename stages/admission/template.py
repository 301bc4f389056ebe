"""Renders a request through the model's chat template, so that nothing is dropped and thinking is as asked."""

import logging
import re
import traceback
from collections.abc import Iterator
from typing import NamedTuple

from ...parsers.formats import REASONING_FORMATS, ReasoningFormat
from ...parsers.output_format import OutputFormat
from ...parsers.start import read_start
from ...parsers.tool_formats import ToolFormat
from ...schemas.errors import RequestError, invalid_request
from ...schemas.messages import ChatMessage
from ...schemas.request import Request
from ..checkpoint import Checkpoint
from ..checkpoint.model_folder import SERVED_TEMPLATES
from ..checkpoint.turn_end import after_answer, end_token
from .adaptations import ADAPTATIONS, Adaptation, developer_as_system, list_tools
from .escaping import BREAK, Escaper
from .history import History, Shaped, shape_history, text_of
from .probes import TOOL, ProbedTemplate, Variables, conversation, with_results_from_user, without_tags
from .thinking import FLAG, Thinking, shared_end

log = logging.getLogger(__name__)

# Like `BREAK`, these pass through a template unchanged. They are removed from the rendered text.
_CONTINUE_HERE, _HIDE, _JOIN = BREAK[::-1], f"h{BREAK[::2]}", f"j{BREAK[1::2]}"
_RESERVED = {
    *("messages", "conversations", "tools", "chat_template"),
    *("add_generation_prompt", "continue_final_message", "return_assistant_tokens_mask"),
}
_MAX_LOGGED_CHARACTERS = 300
# Reasoning about a result that was written as text begins with these words. Without them SmolLM3 calls again.
_AFTER_RESULT = "Okay, the tool has answered."


class Rendered(NamedTuple):
    text: str
    """The prompt, with `BREAK` in it."""
    prefilled: int
    """How many of its last characters are a part of the model's turn, such as a continued message."""
    thinking_off: bool
    stop: str | None
    """The text that ends the model's turn, if the template has no token for that."""


def rendered_probes(checkpoint: Checkpoint) -> list[str]:
    """What the templates write for thinking, for tools and for a past call, by which `auto` knows the formats."""
    texts = []
    for name in checkpoint.chat_templates.keys() & SERVED_TEMPLATES:
        template = ProbedTemplate(checkpoint.chat_templates[name], checkpoint.special_tokens)
        thinking = Thinking(template)
        reasoned = conversation("ua")
        reasoned[1]["reasoning"] = "Some thought."
        called = conversation("uct", template.id_pattern)
        called[1]["reasoning"] = "Some thought."
        texts += [thinking.on, thinking.off, template.probe(reasoned)]
        texts += [template.probe("u", [TOOL]), template.probe(called, [TOOL])]
    return sorted(filter(None, texts))


class ChatTemplate:
    def __init__(self, checkpoint: Checkpoint, output_format: OutputFormat) -> None:
        self._templates = {
            name: _Template(checkpoint, source, output_format)
            for name, source in checkpoint.chat_templates.items()
            if name in SERVED_TEMPLATES
        }
        default = self._templates.get("default")
        self.header = default.probed.probe([{"role": "user", "content": _HIDE}]).partition(_HIDE)[2] if default else ""
        """What the template writes to begin the model's turn. Empty if that could not be found out."""

    def findings(self) -> tuple[str, ...]:
        """What the probes found, in a few lines for an operator."""
        lines = [
            line if name == "default" else f"{name} template, {line}"
            for name, template in self._templates.items()
            for line in template.findings()
        ]
        return tuple(lines) or ("none: only a raw `prompt` is served",)

    def render(self, request: Request, messages: list[ChatMessage]) -> Rendered:
        offered = request.tools if request.tool_choice != "none" else []
        template = (self._templates.get("tool_use") if offered else None) or self._templates.get("default")
        if template is None:
            raise invalid_request("This model has no chat template. Send a raw `prompt` instead.", "messages")
        if reserved := sorted(_RESERVED & request.chat_template_kwargs.keys()):
            param = f"chat_template_kwargs.{reserved[0]}"
            raise invalid_request(f"`{param}` is set by the server.", param)
        return template.render(request, messages, [tool.model_dump(exclude_none=True) for tool in offered])


class _Template:
    """One of the model's templates, with what the probes found."""

    def __init__(self, checkpoint: Checkpoint, source: str, output_format: OutputFormat) -> None:
        vocabulary, self._reasoning = output_format.vocabulary, output_format.reasoning
        self.probed = probed = ProbedTemplate(source, checkpoint.special_tokens)
        self._thinking, self._tools = Thinking(probed), probed.writable(output_format.tools)
        self._needed = {
            with_tools: probed.adaptations(self._tools, [TOOL] * (with_tools and probed.lists_tools))
            for with_tools in (False, True)
        }
        # Without a parser the template still cuts at `</think>`, rightly so only if its prompt opens reasoning.
        usual = REASONING_FORMATS["deepseek_r1"]
        self._cut_at = self._reasoning or (None if self._thinking.on.rstrip().endswith(usual.opens) else usual)
        self._escape = Escaper(vocabulary).escape
        markers = self._reasoning.markers if self._reasoning else ()
        # Reasoning markers stay tokens in a continued message, so that it can open or close reasoning.
        self._escape_prefill = Escaper(vocabulary, spared=markers).escape
        between = after_answer(source, checkpoint.special_tokens, vocabulary.added)
        token = end_token(between, vocabulary.added, vocabulary.end_tokens)
        self._end = "" if token is None else vocabulary.pieces[token].decode()
        first_line = re.search(r"\n\S.*\S|\S.{2,}\S", between)
        self._stop = first_line[0] if first_line and token is None else None
        # Gemma continues its turn in a second assistant message, although it has written the first one's end.
        seam = probed.probe([*conversation("u"), *[{"role": "assistant", "content": _JOIN}] * 2]).split(_JOIN)[1:2]
        self._seam = seam[0] if seam and seam[0].strip() == self._end else ""
        self._instruction, following = self._thinking.instruction()
        self._anchor = next((text for text in vocabulary.added if text.strip() and following.startswith(text)), None)

    def findings(self) -> Iterator[str]:
        probed = self.probed
        if not probed.takes("u"):
            try:
                probed.render(conversation("u"), [], {})
                yield "fault: a lone user message does not reach the prompt"
            except Exception as error:  # noqa: BLE001 - A template is a program, and can raise anything.
                yield f"fault: a lone user message raises {_cause(error, '', '')}"
            return
        needed = [each.finding for each in ADAPTATIONS if each in self._needed[False] + self._needed[True]]
        needed = [ADAPTATIONS[0].finding] * (not probed.knows_developer) + needed
        yield f"adapted where needed: {'; '.join(needed) or 'nothing'}"
        lister = "the template" if probed.lists_tools else "Headrace, in the system message"
        yield f"tools: {self._tools.name} calls, listed by {lister}" if self._tools else "tools: no known format"
        yield f"thinking: {self._thinking.describe() if self._reasoning or self._thinking.reasons else 'none'}"
        yield f"end of turn: {self._end or (repr(self._stop) if self._stop else 'the declared end tokens')}"

    def render(self, request: Request, messages: list[ChatMessage], tools: list[Shaped]) -> Rendered:
        switch, switch_param = self._thinking.asked(request)
        if switch and not (self._reasoning or self._thinking.reasons):
            raise invalid_request(f"This model does not reason. Leave `{switch_param}` out.", switch_param)
        self._check_format(messages, tools)
        id_pattern = (self._tools and self._tools.past_call_id) or self.probed.id_pattern
        history = shape_history(messages, self._escape, id_pattern)
        history = history if self.probed.knows_developer else developer_as_system(history)
        history = [self._protected(each) for each in self._thinking.with_flags(history, switch)]
        prefill = self._escape_prefill(_prefill(messages[-1])) if request.continue_final_message else None
        if prefill is not None:
            history[-1]["content"] = prefill + _CONTINUE_HERE
        variables = self._thinking.variables(switch, request.reasoning_effort)
        if request.documents:
            if "documents" not in self.probed.source:
                raise invalid_request(
                    "This model's chat template reads no `documents`. Put them in a message.", "documents"
                )
            variables["documents"] = self._escape(request.documents)
        variables |= self._escape(request.chat_template_kwargs)
        begin_turn = prefill is None and request.begins_turn
        text, history, tools = self._fit(history, self._escape(tools), variables, begin_turn=begin_turn)
        if not request.begins_turn:
            return Rendered(text, 0, switch is False, self._stop)
        if prefill is not None:
            text, found, _ = text.partition(_CONTINUE_HERE)
            if not found:
                raise invalid_request("This model's chat template drops the final message.", "continue_final_message")
            # A template may drop the start of the message, such as its finished reasoning.
            return Rendered(text, shared_end(text, prefill), switch is False, self._stop)

        def differs_with_thinking(on: bool) -> bool:
            switched = variables | self._thinking.variables(on, "high" if on else "none")
            other = self.probed.probe(self._thinking.with_flags(history, on), tools, switched)
            return self._finish(other) != text

        format, off = self._reasoning, switch is False
        # A format with headers has no turn without reasoning, and its template takes only an effort.
        if format and not format.header_end and not off:
            start = read_start(format, text, since=len(text))
            if switch and start in ("closed", "answer"):
                message = (
                    f"This model's chat template keeps thinking off for these `messages`, despite `{switch_param}`."
                )
                raise invalid_request(message, switch_param)
            if start == "undecided" and switch:
                opener = format.opens[0] + "\n" * format.forced_closing.startswith("\n")
                follows_written_result = messages[-1].role == "tool" and not self.probed.shows_calls
                if not differs_with_thinking(False):
                    text = self._with_instruction(text, format, has_tools=bool(tools))
                    # Made to reason about a result, Granite 3.3 repeats its call or gives no answer.
                    text += "" if follows_written_result else opener
                elif follows_written_result:
                    return Rendered(text + opener + _AFTER_RESULT, len(_AFTER_RESULT), off, self._stop)
            elif start == "undecided" and self._thinking.off_by_default:
                # Where the switch is not heeded, the conversation's own system message may ask for reasoning.
                off = format.opens[0] not in text or differs_with_thinking(True)
                # The request may also have set the template's own effort or budget.
                off = off and not (request.chat_template_kwargs and differs_with_thinking(False))
        return Rendered(text, 0, off, self._stop)

    def _with_instruction(self, text: str, format: ReasoningFormat, *, has_tools: bool) -> str:
        """Add what the template's switch would have told the model, had it been heeded."""
        if self._anchor is None:
            return text
        instruction = self._instruction
        if has_tools and self._tools:
            # Granite 3.3's own instruction demands a <response>, and the model then invents results in place of calls.
            instruction = (
                f"\nFirst think briefly between {format.opens[0]}{format.closes[0]}. "
                f"Then call a tool with {self._tools.opener}, or respond."
            )
        return text.replace(self._anchor, instruction + self._anchor, 1)

    def _check_format(self, messages: list[ChatMessage], tools: list[Shaped]) -> None:
        if self._tools:
            return
        if tools and not self.probed.lists_tools:
            message = "This model's chat template has no place for tools. Its operator can give it one that has, with "
            raise invalid_request(message + "--chat-template, or name a format with --tool-call-parser.", "tools")
        for index, each in enumerate(messages):
            if each.role == "assistant" and each.tool_calls and not self.probed.shows_calls:
                message = "This model's chat template has no place for tool calls, and their format is not known. Its "
                param = f"messages[{index}].tool_calls"
                raise invalid_request(message + "operator can name one with --tool-call-parser.", param)

    def _protected(self, message: Shaped) -> Shaped:
        """Hide the words at which templates cut a message, where the text only quotes them."""
        text = message["content"]
        if message["role"] == "assistant" and self._cut_at:
            opens, closes = self._cut_at.opens, self._cut_at.closes
            # An answer that begins with its reasoning is left for the template to shorten, as its maker meant.
            cut = text.find(closes[0]) + len(closes[0]) if text.lstrip().startswith(opens) and closes[0] in text else 0
            quoted = text[cut:]
            for marker in (*opens, *closes):
                quoted = quoted.replace(marker, marker[0] + _HIDE + marker[1:])
            text = text[:cut] + quoted
        # Some templates strip their flag from any message, and would take it out of a word such as `/thinking`.
        text = re.sub("/(?=(no_)?think)", lambda at: "/" if _is_markup(at) else f"/{_HIDE}", text)
        return message | {"content": text}

    def _fit(
        self, history: History, tools: list[Shaped], variables: Variables, *, begin_turn: bool
    ) -> tuple[str, History, list[Shaped]]:
        """Render the first version of the conversation that the template shows whole, and return that version too."""
        raised: Exception | None = None
        protected = {each["content"] for each in history}
        for version, given in self._versions(history, tools):
            # An adaptation makes new texts, in which a marker may follow another message's words.
            adapted = [each if each["content"] in protected else self._protected(each) for each in version]
            try:
                if self.probed.shows(adapted, given, variables, begin_turn=begin_turn):
                    marked = [_marked(each) for each in adapted]
                    text = self.probed.render(marked, given, variables, begin_turn=begin_turn)
                    return self._finish(text), marked, given
            except Exception as error:  # noqa: BLE001 - A template is a program, and can raise anything.
                raised = raised or error
        raise self._refusal(raised, repr((history, tools, variables)))

    def _versions(self, history: History, tools: list[Shaped]) -> Iterator[tuple[History, list[Shaped]]]:
        """The conversation as it is; with what the probes found to be needed; and as plain alternating turns."""
        format = self._tools
        listings = [(history, tools)] if self.probed.lists_tools or not tools else []
        if tools and format:  # A template may also stop listing tools, as SmolLM3's does after /system_override.
            listings.append((list_tools(history, tools, format), []))
        for listed, given in listings:
            yield listed, given
            yield _adapted(listed, self._needed[bool(given)], format), given
        for listed, given in listings:
            yield _adapted(listed, list(ADAPTATIONS), format and with_results_from_user(format)), given

    def _finish(self, text: str) -> str:
        return text.replace(_JOIN + self._seam, "").replace(_JOIN, "").replace(_HIDE, "")

    def _refusal(self, raised: Exception | None, request_text: str) -> RequestError:
        if raised is None:
            message = "This model's chat template leaves a message or a tool out of the prompt, however they are "
            return invalid_request(message + "arranged. Its operator can replace it with --chat-template.", "messages")
        log.warning("the chat template raised %s", _cause(raised, request_text, self.probed.source))
        message = (
            "The model's chat template refuses this request, and admission's log has the cause. Check `messages`, "
        )
        return invalid_request(message + "and `tools` and `chat_template_kwargs` if given.", "messages")


def _adapted(history: History, adaptations: list[Adaptation], format: ToolFormat | None) -> History:
    for adaptation in adaptations:
        history = adaptation.apply(history, format)
    return history


def _is_markup(slash: re.Match[str]) -> bool:
    """Whether the slash begins a thinking flag, or belongs to a closing marker."""
    return bool(FLAG.match(slash.string, slash.start())) or slash.string.endswith("<", 0, slash.start())


def _marked(message: Shaped) -> Shaped:
    return message | {"content": message["content"] + _JOIN} if "leads_to_calls" in message else message


def _cause(error: Exception, request_text: str, source: str) -> str:
    """The error and its line in the template. Words that may have come from the request are kept out of the log."""
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == "<template>"]
    own, private = set(re.findall(r"\w+", source)), request_text.lower()
    said = re.sub(
        r"\w+",
        lambda word: word[0] if word[0] in own or word[0].lower() not in private else "***",
        without_tags(str(error)).replace(BREAK, "")[:_MAX_LOGGED_CHARACTERS],
    )
    return f"{type(error).__name__}{f' at line {lines[-1]}' if lines else ''}: {said}"


def _prefill(message: ChatMessage) -> str:
    if message.role != "assistant" or message.tool_calls:
        text = "`continue_final_message` needs a last message from the assistant, with text and no tool calls."
        raise invalid_request(text, "continue_final_message")
    return text_of(message)
