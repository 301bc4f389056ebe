"""How each model family marks its reasoning. A format is data and not code, so no plugin can slow a step down."""

import re
from dataclasses import KW_ONLY, dataclass, replace

MAX_MARKER_BYTES = 128
MAX_HEADER_TOKENS = 128


@dataclass(frozen=True)
class ReasoningFormat:
    """A part of a marker that is an added token of the model matches by id. The rest matches as text."""

    name: str
    open: str | tuple[str, ...]
    """Starts reasoning, at the start of a turn. A tuple gives several aliases."""
    close: str | tuple[str, ...]
    """Ends reasoning."""
    _: KW_ONLY
    closing: str | None = None
    """All that the model writes between its reasoning and its answer. It is forced when the budget runs out."""
    answer_open: str | None = None
    answer_close: str | None = None
    """A wrapper around the answer, kept out of the content and the grammar."""
    turn_close: str | None = None
    """Stands between the answer or the tool calls and the end token."""
    reopens: bool = False
    """Whether `open` starts reasoning again after an unconstrained answer has begun."""
    pause: str | None = None
    """Ends one message of reasoning but not reasoning itself. A header follows, up to `header_end`."""
    header_end: str | None = None
    """Makes `close` the start of a header, which counts once this follows within `max_header_tokens`."""
    max_header_tokens: int = 0
    match_spelled: bool = False
    """Whether a marker that has a token of its own also counts when it is spelled in smaller pieces."""

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not re.fullmatch(r"[\w.-]{1,64}", self.name):
            raise ValueError("a reasoning format's name is 1 to 64 letters, digits, dots, dashes or underscores")
        if not self.opens or not self.closes:
            raise ValueError(f"the reasoning format {self.name} needs both `open` and `close`")
        for marker in self.markers:
            if not isinstance(marker, str) or not marker.strip() or len(marker.encode()) > MAX_MARKER_BYTES:
                raise ValueError(f"each marker of {self.name} must be visible text of up to {MAX_MARKER_BYTES} bytes")
        if type(self.max_header_tokens) is not int or not 0 <= self.max_header_tokens <= MAX_HEADER_TOKENS:
            raise ValueError(f"`max_header_tokens` of {self.name} must be an integer from 0 to {MAX_HEADER_TOKENS}")
        if not isinstance(self.forced_closing, str) or not any(
            close.strip() in self.forced_closing for close in self.closes
        ):
            raise ValueError(f"`closing` of {self.name} must contain `close`")
        if self.pause and not self.header_end:
            raise ValueError(f"`pause` of {self.name} needs `header_end`")

    @property
    def opens(self) -> tuple[str, ...]:
        return _aliases(self.open)

    @property
    def closes(self) -> tuple[str, ...]:
        return _aliases(self.close)

    @property
    def markers(self) -> tuple[str, ...]:
        optional = (self.answer_open, self.answer_close, self.turn_close, self.pause, self.header_end)
        return (*self.opens, *self.closes, *(marker for marker in optional if marker is not None))

    @property
    def forced_closing(self) -> str:
        return self.closing or self.closes[0] + (self.header_end or "") + (self.answer_open or "")


def _aliases(marker: str | tuple[str, ...]) -> tuple[str, ...]:
    return tuple(marker) if isinstance(marker, tuple | list) else (marker,)


_THINK = ReasoningFormat("deepseek_r1", "<think>", "</think>", closing="\n</think>\n\n")
_BUILT_IN = (
    _THINK,
    replace(_THINK, name="qwen3"),
    replace(_THINK, name="minimax_m2"),
    replace(_THINK, name="olmo3"),
    replace(_THINK, name="step3", closing="\n</think>\n"),
    replace(_THINK, name="step3p5", closing="\n</think>\n"),
    replace(_THINK, name="glm45", closing=None),
    replace(_THINK, name="deepseek_v3", closing=None),
    replace(_THINK, name="kimi_k2", closing=None),
    replace(_THINK, name="granite3_3", closing=None, answer_open="<response>", answer_close="</response>"),
    replace(
        _THINK, name="hunyuan_a13b", closing="\n</think>\n<answer>\n", answer_open="<answer>", answer_close="</answer>"
    ),
    ReasoningFormat("minimax_m3", "<mm:think>", "</mm:think>", match_spelled=True),
    ReasoningFormat("mistral", "[THINK]", "[/THINK]"),
    ReasoningFormat("seed_oss", "<seed:think>", "</seed:think>"),
    ReasoningFormat("gemma4", "<|channel>thought", "<channel|>", closing="\n<channel|>"),
    ReasoningFormat(
        "granite",
        ("Here is my thought process:", "Here's my thought process:"),
        ("Here is my response:", "Here's my response:"),
        closing="\n\nHere is my response:\n",
    ),
    ReasoningFormat(
        "kimi_k3",
        "<|open|>think<|sep|>",
        "<|close|>think<|sep|>",
        answer_open="<|open|>response<|sep|>",
        answer_close="<|close|>response<|sep|>",
        turn_close="<|close|>message<|sep|>",
        reopens=True,
    ),
    ReasoningFormat(
        "openai_gptoss",
        ("<|channel|>analysis<|message|>", "<|channel|>commentary<|message|>"),
        "<|channel|>final",
        closing="<|end|><|start|>assistant<|channel|>final<|message|>",
        pause="<|end|>",
        header_end="<|message|>",
        max_header_tokens=19,
    ),
)

REASONING_FORMATS = {each.name: each for each in _BUILT_IN}
