"""How each model family writes tool calls. The grammar, the parser and the writer share a row, so they agree."""

import re
from dataclasses import dataclass
from functools import partial

MAX_TEXT_BYTES = 128
NOT_IN_NAME = re.compile(r"[^A-Za-z0-9_.-]")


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
class LiteralSyntax:
    """A syntax like JSON's, in which the arguments' names have no quotes."""

    style: str
    """The compiler's name for this syntax."""
    brackets: str
    """The two characters around the arguments."""
    assign: str
    quotes: tuple[str, ...]
    python: bool = False
    """Whether values are Python's: strings have escapes, nested keys have quotes, and `true` is `True`."""


@dataclass(frozen=True, kw_only=True)
class ResultSyntax:
    """How the model expects a tool's result, for a chat template that has no place for one."""

    role: str = "user"
    before: str = "<tool_response>\n"
    """`{name}` stands for the tool's name."""
    after: str = "\n</tool_response>"


@dataclass(frozen=True, kw_only=True)
class ToolFormat:
    """The model writes: opener, before_calls, calls with a separator between them, closer.

    Each call is: before_name, name, after_name, arguments, after_call.
    """

    name: str
    opener: str
    """The marker that ends free text and starts the calls. If it is empty, the start of a call serves instead."""
    before_name: str
    after_name: tuple[str, ...]
    """The accepted aliases of the text after the name. `#` stands for the call's number."""
    after_call: str = ""
    repeats_opener: bool = False
    """Whether each call has an opener of its own."""
    parallel: bool = True
    closer: str = ""
    key_values: KeyValueSyntax | None = None
    """If this and `literals` are None, the arguments are one JSON object."""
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
    opener_aliases: tuple[str, ...] = ()
    before_calls: str = ""
    separator: str | None = None
    """Stands between two calls. By default a newline if `repeats_opener`, and otherwise nothing."""
    literals: LiteralSyntax | None = None
    result: ResultSyntax = ResultSyntax()

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not re.fullmatch(r"[\w.-]{1,64}", self.name):
            raise ValueError("a tool format's name is 1 to 64 letters, digits, dots, dashes or underscores")
        for field in ("after_name", "implicit", "opener_aliases"):
            if not isinstance(getattr(self, field), tuple):
                raise ValueError(f"`{field}` of {self.name} must be a tuple")
        if not all(isinstance(text, str) and len(text.encode()) <= MAX_TEXT_BYTES for text in self.texts):
            raise ValueError(f"each marker of {self.name} must be text of up to {MAX_TEXT_BYTES} bytes")
        if not all(text.strip() for text in (self.opener or self.before_name, *self.opener_aliases, *self.implicit)):
            raise ValueError(f"{self.name} needs visible text to open its calls")
        if not self.opener and (self.before_calls or self.implicit or self.opener_aliases or self.repeats_opener):
            raise ValueError(f"{self.name} needs `opener`")
        if not self.after_name or any(alias and not NOT_IN_NAME.match(alias) for alias in self.after_name):
            raise ValueError(f"`after_name` of {self.name} must begin with a character that no tool's name has")
        if self.parallel and not (self.before_name or self.repeats_opener or self.separator):
            raise ValueError(f"parallel calls of {self.name} need `before_name`, `separator` or `repeats_opener`")
        if self.repeats_opener and (self.closer or self.before_calls):
            raise ValueError(f"with `repeats_opener`, {self.name} must use `before_name` and `after_call` alone")

    def openers(self, tools: list[str]) -> list[str]:
        if self.opener:
            return [self.opener, *self.opener_aliases]
        return [self.before_name + tool + self.after_name[0] for tool in tools]

    @property
    def between_calls(self) -> str:
        return "\n" * self.repeats_opener if self.separator is None else self.separator

    @property
    def texts(self) -> tuple[str, ...]:
        fixed = (self.opener, self.before_calls, self.before_name, self.after_call, self.between_calls, self.closer)
        quotes = self.literals.quotes if self.literals else ()
        return (*fixed, *self.after_name, *self.implicit, *self.opener_aliases, *quotes)


def _dsml(name: str, style: str, prefix: str, wrapper: str) -> ToolFormat:
    return ToolFormat(
        name=name,
        opener=f"<{prefix}{wrapper}>",
        before_name=f'\n<{prefix}invoke name="',
        after_name=('">\n',),
        key_values=KeyValueSyntax(
            style=style,
            before_key=f'<{prefix}parameter name="',
            after_key='"',
            before_value=">",
            after_value=f"</{prefix}parameter>",
        ),
        after_call=f"\n</{prefix}invoke>",
        loose_newline=True,
        closer=f"\n</{prefix}{wrapper}>",
        implicit=(f"<{prefix}{wrapper}>",),
        result=ResultSyntax(before="<tool_result>", after="</tool_result>"),
    )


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
        result=ResultSyntax(before="<｜tool▁output▁begin｜>", after="<｜tool▁output▁end｜>"),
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
        result=ResultSyntax(role="ipython", before="", after=""),
    ),
    ToolFormat(
        name="granite",
        opener="<|tool_call|>",
        opener_aliases=("<tool_call>",),  # Granite 3.1 writes this plain text in place of the token.
        before_calls="[",
        before_name='{"name": "',
        after_name=('", "arguments": ',),
        after_call="}",
        separator=", ",
        closer="]",
        implicit=("<|tool_call|>",),
        result=ResultSyntax(role="tool_response", before="", after=""),
    ),
    ToolFormat(
        name="gemma4",
        opener="<|tool_call>",
        repeats_opener=True,
        separator="",
        before_name="call:",
        after_name=("",),
        literals=LiteralSyntax(style="gemma", brackets="{}", assign=":", quotes=('<|"|>',)),
        after_call="<tool_call|>",
        implicit=("<|tool_call>",),
        result=ResultSyntax(before='<|tool_response>response:{name}{value:<|"|>', after='<|"|>}<tool_response|>'),
    ),
    ToolFormat(
        name="mistral",
        opener="[TOOL_CALLS]",
        repeats_opener=True,
        separator="",
        before_name="",
        after_name=("[ARGS]",),
        implicit=("[TOOL_CALLS]",),
        past_call_id="call{number:05}",  # Some of Mistral's templates refuse any id but nine letters and digits.
        result=ResultSyntax(before="[TOOL_RESULTS]", after="[/TOOL_RESULTS]"),
    ),
    _dsml("deepseek_v4", "deepseek_xml", "｜DSML｜", "tool_calls"),
    _dsml("deepseek_v41", "deepseek_v4_1_xml", "｜DSML｜ ", "calls"),
    ToolFormat(
        name="lfm2",
        opener="<|tool_call_start|>",
        before_calls="[",
        before_name="",
        after_name=("",),
        literals=LiteralSyntax(style="python", brackets="()", assign="=", quotes=('"', "'"), python=True),
        separator=", ",
        closer="]<|tool_call_end|>",
        implicit=("<|tool_call_start|>",),
        result=ResultSyntax(role="tool", before="", after=""),
    ),
    ToolFormat(
        name="minimax_m2",
        opener="<minimax:tool_call>",
        before_name='\n<invoke name="',
        after_name=('">\n',),
        key_values=KeyValueSyntax(
            style="minimax_xml",
            before_key='<parameter name="',
            after_key='">',
            before_value="",
            after_value="</parameter>",
        ),
        after_call="\n</invoke>",
        loose_newline=True,
        closer="\n</minimax:tool_call>",
        implicit=("<minimax:tool_call>",),
        result=ResultSyntax(role="tool", before="<response>", after="</response>"),
    ),
)

TOOL_FORMATS = {each.name: each for each in _BUILT_IN}
BUILT_IN_TOOL_FORMATS = frozenset(TOOL_FORMATS)
