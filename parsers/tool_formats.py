"""How each model family writes tool calls. The grammar and the parser are built from the same row, so they agree."""

from dataclasses import dataclass
from functools import partial


@dataclass(frozen=True, kw_only=True)
class KeyValueSyntax:
    """A syntax in which each argument is an XML-like element, and strings have no quotes."""

    style: str
    """xgrammar's name for this syntax."""
    before_key: str
    after_key: str
    before_value: str
    """Ends the element's opening tag. Only whitespace or a type may stand between `after_key` and this."""
    after_value: str
    padding: str = ""
    """Whitespace that is written on both sides of a value, and is not part of it."""
    escapes_keys: bool = False
    """Whether a key is an XML attribute, with `&quot;` and `&amp;`."""


@dataclass(frozen=True, kw_only=True)
class ToolFormat:
    """The model writes: opener, calls, closer. Each call is: before_name, name, after_name, arguments, after_call."""

    name: str
    opener: str
    """The marker that ends free text and starts the calls. If it is empty, the start of a call serves instead."""
    before_name: str
    after_name: tuple[str, ...]
    """The accepted aliases of the text after the name. `#` stands for the call's number."""
    after_call: str = ""
    repeats_opener: bool = False
    """Whether each call has an opener of its own, on a new line."""
    parallel: bool = True
    closer: str = ""
    key_values: KeyValueSyntax | None = None
    """None where the arguments are one JSON object."""
    loose_newline: bool = False
    """Whether a newline before `after_call` is optional."""
    implicit: tuple[str, ...] = ()
    """Markers that both end reasoning and start the calls, in place of `opener`."""
    in_header: bool = False
    """Whether the `implicit` markers count only in a message's header, and not in the text of reasoning."""
    past_call_id: str | None = None
    """The id that the model expects a past call to have, where its template shows ids."""
    listed_in_system: bool = False
    """Whether the family's template shows calls and results, but leaves the list of tools to the system message."""
    reasoning: str | None = None
    """The reasoning format whose markers the calls are built from."""

    def openers(self, tools: list[str]) -> list[str]:
        return [self.opener] if self.opener else [self.before_name + tool + self.after_name[0] for tool in tools]

    @property
    def texts(self) -> tuple[str, ...]:
        fixed = (self.opener, self.before_name, self.after_call, self.closer)
        return (*fixed, *self.after_name, *self.implicit)


_in_tool_call_tags = partial(ToolFormat, opener="<tool_call>", repeats_opener=True, implicit=("<tool_call>",))
_BUILT_IN = (
    _in_tool_call_tags(
        name="hermes",
        before_name='\n{"name": "',
        after_name=('", "arguments": ',),
        after_call="}\n</tool_call>",
    ),
    _in_tool_call_tags(
        name="qwen3_xml",
        before_name="\n<function=",
        after_name=(">\n",),
        after_call="\n</function>\n</tool_call>",
        loose_newline=True,
        key_values=KeyValueSyntax(
            style="qwen_xml",
            before_key="<parameter=",
            after_key=">",
            before_value="",
            after_value="</parameter>",
            padding="\n",
        ),
    ),
    _in_tool_call_tags(
        name="glm45",
        before_name="",
        after_name=("", "\n"),
        after_call="</tool_call>",
        loose_newline=True,
        key_values=KeyValueSyntax(
            style="glm_xml",
            before_key="<arg_key>",
            after_key="</arg_key>",
            before_value="<arg_value>",
            after_value="</arg_value>",
        ),
    ),
    ToolFormat(
        name="openai",
        # A call is a message of its own, so one that follows text has to end that text's message first.
        opener="<|end|><|start|>assistant to=",
        before_name="functions.",
        after_name=tuple(
            f"{channel}{kind}<|message|>"
            for channel in ("", "<|channel|>commentary")
            for kind in (" <|constrain|>json", "<|constrain|>json", " json", "")
        ),
        implicit=("to=", "<|channel|>commentary to=", "<|channel|>analysis to="),
        in_header=True,
        reasoning="openai_gptoss",
        parallel=False,
    ),
    ToolFormat(
        name="deepseek_v31",
        opener="<｜tool▁calls▁begin｜>",
        before_name="<｜tool▁call▁begin｜>",
        after_name=("<｜tool▁sep｜>",),
        after_call="<｜tool▁call▁end｜>",
        closer="<｜tool▁calls▁end｜>",
        implicit=("<｜tool▁calls▁begin｜>",),
        listed_in_system=True,
    ),
    ToolFormat(
        name="kimi_k2",
        opener="<|tool_calls_section_begin|>",
        before_name="<|tool_call_begin|>functions.",
        after_name=(":#<|tool_call_argument_begin|>",),
        after_call="<|tool_call_end|>",
        closer="<|tool_calls_section_end|>",
        implicit=("<|tool_calls_section_begin|>",),
        past_call_id="functions.{name}:{number}",
    ),
    ToolFormat(
        name="kimi_k3",
        opener="<|close|>response<|sep|><|open|>tools<|sep|>",
        before_name='<|open|>call tool="',
        after_name=('" index="#"<|sep|>',),
        after_call="<|close|>call<|sep|>",
        closer="<|close|>tools<|sep|>",
        key_values=KeyValueSyntax(
            style="kimi_k3_xml",
            before_key='<|open|>argument key="',
            after_key='"',
            before_value="<|sep|>",
            after_value="<|close|>argument<|sep|>",
            escapes_keys=True,
        ),
        implicit=("<|open|>tools<|sep|>",),
        reasoning="kimi_k3",
    ),
    ToolFormat(
        name="llama3_json",
        opener="",
        before_name='{"name": "',
        after_name=('", "parameters": ',),
        after_call="}",
        parallel=False,
    ),
)

TOOL_FORMATS = {each.name: each for each in _BUILT_IN}
