"""The bodies and replies of /tokenize and /detokenize. Each takes vLLM's names and llama.cpp's."""

from typing import Any

from ...schemas.tokenizing import TokenAnswer, TokenQuestion
from .json_object import JsonObject

Json = dict[str, Any]

_OWN = ("model", "content", "add_special", "parse_special", "with_pieces", "return_token_strs")


def tokenize_question(fields: Json) -> TokenQuestion:
    """Other fields are a chat request's, and admission checks them."""
    body = JsonObject(fields)
    if body.get("parse_special", bool) is False:
        raise body.wrong("parse_special", "can only be true.")
    request = {name: value for name, value in body.fields.items() if name not in _OWN}
    if (content := body.get("content", str)) is not None:
        if "prompt" in request:
            raise body.wrong("content", "and `prompt` mean the same. Give one.")
        request = {"prompt": content, "add_special_tokens": bool(body.get("add_special", bool))} | request
    if body.get("with_pieces", bool):
        return TokenQuestion(request=request, detail="pieces")
    return TokenQuestion(request=request, detail="names" if body.get("return_token_strs", bool) else "ids")


def tokenize_reply(question: TokenQuestion, answer: TokenAnswer) -> Json:
    reply = {"count": answer.prompt_tokens, "max_model_len": answer.max_model_len}
    if question.detail != "pieces":
        return reply | {"tokens": answer.tokens, "token_strs": answer.spellings}
    pairs = zip(answer.tokens or (), answer.spellings or (), strict=True)
    return reply | {"tokens": [{"id": token, "piece": piece} for token, piece in pairs], "token_strs": None}


def detokenize_question(fields: Json) -> TokenQuestion:
    body = JsonObject(fields).only(("model", "tokens"))
    tokens = body.need("tokens", list)
    if not all(type(token) is int and 0 <= token < 2**31 for token in tokens):
        raise body.wrong("tokens", "must be a list of token ids.")
    return TokenQuestion(tokens=tuple(tokens))


def detokenize_reply(_: TokenQuestion, answer: TokenAnswer) -> Json:
    return {"prompt": answer.prompt, "content": answer.prompt}
