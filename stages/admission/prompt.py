"""A request's prompt as tokens, and the state in which it leaves the model's turn."""

import copy
from typing import NamedTuple

from ...parsers.output_format import OutputFormat
from ...parsers.scanner import BLANKS
from ...parsers.start import read_start
from ...schemas.errors import RequestError, invalid_request, over_context
from ...schemas.messages import ChatMessage
from ...schemas.request import Request
from ...schemas.turn import Start
from ..checkpoint import Checkpoint
from ..checkpoint.tokenizer_table import token_ids
from .escaping import BREAK
from .finishing import with_schema_in_prompt
from .sampling import check_token_ids
from .template import ChatTemplate

_USUAL_CHARS_PER_TOKEN = 4
_CHUNK_CHARS = 16 * 1024
# Cutting a text changes its tokens only around the cut, by far fewer than this.
_TOKENS_PER_CUT = 64
_MOST_TOKENS_BEYOND_CONTEXT = 2**17


class Prompt(NamedTuple):
    tokens: tuple[int, ...]
    start: Start
    opens_turn: bool
    """Whether the prompt ends where the model's turn begins, and not in the middle of some text."""
    trim_start: bool = False
    thinking_off: bool = False
    stop: str | None = None


class PromptBuilder:
    def __init__(self, checkpoint: Checkpoint, output_format: OutputFormat, *, max_model_len: int) -> None:
        self._tokenizer = checkpoint.tokenizer
        self.template = ChatTemplate(checkpoint, output_format)
        self._format = output_format.reasoning
        self._vocabulary = vocabulary = output_format.vocabulary
        self.max_model_len = max_model_len
        self._longest_piece = max(map(len, vocabulary.pieces))
        markers = self._format.markers if self._format else ()
        self._boundaries = vocabulary.end_tokens | {
            token
            for text, token in vocabulary.added.items()
            if token in vocabulary.control and not any(text in marker for marker in markers)
        }

    def build(self, request: Request) -> Prompt:
        if (kept := request.truncate_prompt_tokens) is None:
            return self._build(request)
        if kept == -1:
            limit, usual = request.token_limit or self.max_model_len, self.max_model_len // 4
            is_firm = limit < self.max_model_len and not request.fit_max_tokens
            kept = self.max_model_len - (limit if is_firm else max(min(limit, usual), 1))
        prompt = self.build_beyond_context(request)
        self._check_tokens(list(prompt.tokens[-kept:]), "truncate_prompt_tokens")
        return prompt._replace(tokens=prompt.tokens[-kept:])

    def build_beyond_context(self, request: Request) -> Prompt:
        """The whole prompt, for a caller who counts or cuts it."""
        wider = copy.copy(self)
        wider.max_model_len += _MOST_TOKENS_BEYOND_CONTEXT
        try:
            return wider._build(request)
        except RequestError as error:
            if error.failure.code != "context_length":
                raise
            detail = f"The prompt has over {wider.max_model_len}, which is too many to count or cut."
            raise over_context(self.max_model_len, detail, error.failure.param or "prompt") from None

    def _build(self, request: Request) -> Prompt:
        request = with_schema_in_prompt(request)
        if request.messages is not None:
            return self._from_messages(request, request.messages)
        for param in ("chat_template_kwargs", "documents", "continue_final_message"):
            if getattr(request, param):
                raise invalid_request(f"`{param}` needs `messages`: a raw `prompt` meets no template.", param)
        tokens = request.prompt or []
        if isinstance(tokens, str):
            self._check_size(tokens, "prompt")
            tokens = token_ids(self._tokenizer, tokens, add_special_tokens=request.add_special_tokens is not False)
        self._check_tokens(tokens, "prompt")
        prompt = self._from_tokens(tokens)
        if request.reasoning_effort not in (None, "none") and prompt.start != "reasoning":
            message = "A raw `prompt` meets no template, so only an opening marker at its end can turn thinking on."
            raise invalid_request(message, "reasoning_effort")
        return prompt._replace(thinking_off=request.reasoning_effort == "none")

    def _from_messages(self, request: Request, messages: list[ChatMessage]) -> Prompt:
        if len(messages) >= self.max_model_len:
            self._refuse("more messages than that", "messages")
        text, prefilled, thinking_off, stop = self.template.render(request, messages)
        first, *others = text.split(BREAK)
        self._check_size("".join([first, *others]), "messages")
        tokens = token_ids(self._tokenizer, first)
        for piece in others:
            if len(tokens) >= self.max_model_len:
                self._refuse("more tokens than that", "messages")
            tokens += self._vocabulary.encode(piece)
        self._check_tokens(tokens, "messages")
        start = read_start(self._format, text, since=max(len(text) - prefilled, 0)) if self._format else "answer"
        trim_start = self._vocabulary.adds_prefix_space and not prefilled
        return Prompt(tuple(tokens), start, True, trim_start, thinking_off, stop)

    def _from_tokens(self, tokens: list[int]) -> Prompt:
        if self._format is None:
            return Prompt(tuple(tokens), "answer", False)
        text = self._spell(tokens)
        header = self.template.header
        last_turn = next((index for index in range(len(tokens), 0, -1) if tokens[index - 1] in self._boundaries), 0)
        since = len(text) - len(self._spell(tokens[last_turn:]))
        if header.strip(BLANKS) and (found := text.rfind(header)) >= 0:
            since = max(since, found + len(header))
        start = read_start(self._format, text, since=since)
        if start == "answer" and not any(marker in text[since:] for marker in self._format.markers):
            # The start of the model's own text is unknown here, so only a marker that ends the prompt counts.
            start = read_start(self._format, text, since=len(text))
        return Prompt(tuple(tokens), start, opens_turn=bool(header) and text.endswith(header))

    def _spell(self, tokens: list[int]) -> str:
        return b"".join(self._vocabulary.pieces[token] for token in tokens).decode(errors="replace")

    def _check_size(self, text: str, param: str) -> None:
        """Refuse a text that is far too long for the context, having tokenized no more of it than the context holds."""
        if len(text) > self.max_model_len * self._longest_piece:
            self._refuse("more tokens than that", param)
        if len(text) > max(2 * _CHUNK_CHARS, _USUAL_CHARS_PER_TOKEN * self.max_model_len):
            at_least = 0
            for at in range(0, len(text), _CHUNK_CHARS):
                at_least += len(self._vocabulary.encode(text[at : at + _CHUNK_CHARS])) - _TOKENS_PER_CUT
                if at_least >= self.max_model_len:
                    self._refuse("more tokens than that", param)

    def _check_tokens(self, tokens: list[int], param: str) -> None:
        if not tokens:
            raise invalid_request(f"`{param}` gives no tokens.", param)
        if len(tokens) >= self.max_model_len:
            self._refuse(str(len(tokens)), param)
        check_token_ids(tokens, len(self._vocabulary), param)

    def _refuse(self, count: str, param: str) -> None:
        raise over_context(self.max_model_len, f"The prompt has {count}. Shorten `{param}`.", param)
