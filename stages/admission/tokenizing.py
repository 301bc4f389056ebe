"""Answers questions about tokens. A prompt is tokenized as for a request, but may be longer than the context."""

import json
from typing import Any

from ...parsers.vocabulary import Vocabulary
from ...schemas.request import Request, parse_request
from ...schemas.tokenizing import TokenAnswer, TokenQuestion
from ..checkpoint import Checkpoint
from .prompt import PromptBuilder
from .sampling import check_token_ids


def answer_about_tokens(
    question: TokenQuestion, prompts: PromptBuilder, checkpoint: Checkpoint, vocabulary: Vocabulary
) -> TokenAnswer:
    """Raises `RequestError`."""
    if question.request is None:
        check_token_ids(list(question.tokens), len(vocabulary), "tokens")
        return TokenAnswer(ok=True, prompt=checkpoint.tokenizer.decode(question.tokens, skip_special_tokens=False))
    tokens: tuple[int, ...] = ()
    if question.request.get("prompt") != "":  # A request can have no empty prompt, but a text to count may be empty.
        tokens = prompts.build_beyond_context(_request_of(dict(question.request))).tokens
    spellings: list[str | tuple[int, ...]] | None = None
    if question.detail == "names":
        spellings = [checkpoint.tokenizer.id_to_token(token) or "" for token in tokens]
    elif question.detail == "pieces":
        spellings = [_text_or_bytes(vocabulary.pieces[token]) for token in tokens]
    return TokenAnswer(
        ok=True,
        prompt_tokens=len(tokens),
        max_model_len=prompts.max_model_len,
        tokens=None if question.detail == "count" else tokens,
        spellings=None if spellings is None else tuple(spellings),
    )


def _request_of(fields: dict[str, Any]) -> Request:
    is_finished = fields.get("add_generation_prompt") is False and not fields.get("continue_final_message")
    if is_finished:
        del fields["add_generation_prompt"]
    request = parse_request(json.dumps(fields, ensure_ascii=False).encode())
    return request.without_turn() if is_finished else request


def _text_or_bytes(piece: bytes) -> str | tuple[int, ...]:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return tuple(piece)
