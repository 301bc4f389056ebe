"""What becomes of each top-level field that real clients send. The parsers, the tests and docs/fields.md share it.

Nothing that would change the answer is ignored. A field is honoured, is a hint, is taken only at a value that changes
nothing, or is refused by name.
"""

import difflib
import json
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

from .aliases import BUDGET_ALIASES, CONSTRAINT_ALIASES
from .errors import RequestError, invalid_request


class Rule(NamedTuple):
    treatment: Literal["honoured", "hint", "refused"]
    note: str = ""
    """For a refused field, what to do instead."""
    neutral: tuple[Any, ...] = ()
    """The values at which a refused field changes nothing, and so is accepted."""


Table = Mapping[str, Rule]


def _honoured(names: str | Iterable[str], note: str = "") -> dict[str, Rule]:
    return dict.fromkeys(names.split() if isinstance(names, str) else sorted(names), Rule("honoured", note))


def _hints(names: str, note: str) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), Rule("hint", note))


def _refused(names: str, note: str, *neutral: Any) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), Rule("refused", note, neutral))


_SAMPLERS = "Shape the sampling with `temperature`, `top_p`, `top_k`, `min_p` and the penalties."
_TEXT_ONLY = "Only text is served."
_NO_TOKEN_IDS = "Replies hold text. /tokenize gives token ids."
_NO_HOSTED_TOOLS = "The server runs no tools of its own. Offer a function."
_FOR_A_PROVIDER = "It is for a provider's billing, routing or records."
_FOR_A_CACHE = "The prefix cache needs no marks."
_SERVER_FORMAT = "The deployment's reasoning format decides that."

_OPENAI_HINTS = {
    **_hints("user service_tier safety_identifier", _FOR_A_PROVIDER),
    **_hints("prompt_cache_key prompt_cache_options prompt_cache_retention", _FOR_A_CACHE),
    **_refused("moderation", "The server has no moderation model."),
}
_VLLM_OTHERS = {
    **_hints("request_id session_id", "The subject or `Idempotency-Key` names a request."),
    **_hints("media_io_kwargs mm_processor_kwargs mm_payload return_mm_kwargs", "It applies only to media."),
    **_refused("watermarking", "Text is not watermarked.", False),
    **_refused("kv_transfer_params ec_transfer_params vllm_xargs", "It is for vLLM's own plugins.", {}),
}

CHAT: Table = {
    **_honoured("model messages prompt chat_template_kwargs continue_final_message metadata stream"),
    **_honoured("max_tokens max_completion_tokens", "-1 means no limit."),
    **_honoured("min_tokens stop_token_ids ignore_eos temperature top_k min_p seed logprobs top_logprobs"),
    **_honoured("presence_penalty frequency_penalty repetition_penalty tools tool_choice parallel_tool_calls"),
    **_honoured("json_layout min_answer_tokens reasoning_effort priority timeout_s data_parallel_rank"),
    **_honoured(CONSTRAINT_ALIASES, "A constraint. Give one."),
    **_honoured(BUDGET_ALIASES, "A thinking budget."),
    **_honoured("stop", "Empty strings are left out."),
    **_honoured("top_p", "0 keeps the likeliest token alone."),
    **_honoured("logit_bias", "By token id, as an object or as llama.cpp's pairs. `false` is -100."),
    **_honoured("n_predict", "The same as `max_tokens`."),
    **_honoured("repeat_penalty", "The same as `repetition_penalty`, over the whole context."),
    **_honoured("n_probs", "The same as `logprobs` with `top_logprobs`."),
    **_honoured("fit_max_tokens", "`true` lowers `max_tokens` to what the context has left, in place of a refusal."),
    **_honoured("include_reasoning", "`false` leaves the reasoning's text out of the events and the result."),
    **_honoured("skip_special_tokens", "`false` keeps control tokens in the text, except the one that ends the turn."),
    **_honoured("include_stop_str_in_output", "`true` keeps the stop string at the end of the text."),
    **_honoured(
        "truncate_prompt_tokens",
        "Keeps the prompt's last tokens. -1 leaves room for `max_tokens`, or else a quarter of the context.",
    ),
    **_honoured("add_special_tokens", "For a `prompt`. With `messages` the template adds them, so it must be false."),
    **_honoured("add_generation_prompt", "It must be the opposite of `continue_final_message`, except in /tokenize."),
    **_honoured("on_length repetition_detection field_confidence schema_in_prompt", "See [extraction](extraction.md)."),
    **_honoured("documents", "For a chat template that reads them. It is refused for any other."),
    **_honoured("cache_salt", "Requests share cached prefixes only if they have the same salt."),
    **_OPENAI_HINTS,
    **_VLLM_OTHERS,
    **_hints("store", "Every result is stored."),
    **_hints("stream_options", "The gateway honours `include_usage`, and ignores the rest."),
    **_hints("prediction verbosity", "The model takes no such advice."),
    **_hints("spaces_between_special_tokens", "Tokens are joined as they are spelled."),
    **_hints("cache_prompt n_cache_reuse id_slot n_keep n_discard", "The prefix cache decides, and no context shifts."),
    **_hints("backend_sampling min_keep preserved_tokens t_max_prompt_ms", "It tunes llama.cpp's own machinery."),
    **_hints(
        "speculative.n_max speculative.n_min speculative.p_min speculative.type speculative.ngram_size_n "
        "speculative.ngram_size_m speculative.ngram_min_hits",
        "Drafts never change the text.",
    ),
    **_hints(
        "stream_interval sse_ping_interval include_usage timings_per_token return_progress verbose",
        "It asks for another pace of chunks, or for more figures in them.",
    ),
    **_hints(
        "dry_base dry_allowed_length dry_penalty_last_n dry_sequence_breakers dynatemp_exponent xtc_threshold "
        "mirostat_tau mirostat_eta adaptive_decay",
        "It tunes a sampler that must be off.",
    ),
    **_refused("n n_cmpl", "Publish one request for each answer, or use the HTTP gateway, which honours it.", 1),
    **_refused("best_of", "Every answer that is made is returned.", 1),
    **_refused("echo", "Only /v1/completions honours it, for a text prompt without `logprobs`.", False),
    **_refused("suffix", "Write the model's own infill markers in `prompt`.", ""),
    **_refused("modalities", _TEXT_ONLY, ["text"]),
    **_refused("audio prompt_embeds", _TEXT_ONLY),
    **_refused("functions", "Give `tools`.", []),
    **_refused("function_call", "Give `tool_choice`.", "none"),
    **_refused("web_search_options", _NO_HOSTED_TOOLS),
    **_refused("chat_template", "A template is a program, so only the operator can give one, with --chat-template."),
    **_refused("truncation_side", "`truncate_prompt_tokens` keeps the prompt's end.", "left"),
    **_refused("use_beam_search", "There is no beam search.", False),
    **_refused("length_penalty", "There is no beam search.", 1),
    **_refused("allowed_token_ids bad_words", "Give `logit_bias`, or a constraint.", []),
    **_refused("prompt_logprobs logprob_token_ids", "`top_logprobs` covers the answer's likeliest tokens.", []),
    **_refused("post_sampling_probs", "`logprobs` are the model's own, from before sampling.", False),
    **_refused("return_token_ids return_tokens_as_token_ids return_token_offsets return_tokens", _NO_TOKEN_IDS, False),
    **_refused("return_prompt_text", "`headrace check --prompt` shows the prompt.", False),
    **_refused("routed_experts_prompt_start", "Replies do not name experts.", 0),
    **_refused("response_fields", "Replies have all their fields.", []),
    **_refused("dry_multiplier dynatemp_range xtc_probability mirostat", _SAMPLERS, 0),
    **_refused("typical_p", _SAMPLERS, 1),
    **_refused("top_n_sigma adaptive_target", _SAMPLERS, -1),
    **_refused(
        "samplers",
        "The samplers have one order.",
        ["penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"],
        ["dry", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"],
    ),
    **_refused("repeat_last_n", "A repetition penalty covers the whole context.", -1, 64),
    **_refused("n_indent", "Give `stop`.", 0),
    **_refused("t_max_predict_ms", "Give `timeout_s`.", 0, -1),
    **_refused("lora", "Merge the adapter into the model.", []),
    **_refused("grammar_lazy grammar_triggers", "Give `structured_outputs.structural_tag`.", False, []),
    **_refused("reasoning_format", "Reasoning always comes apart from the answer.", "auto", "deepseek"),
    **_refused("reasoning_control", "Give `thinking_token_budget`.", False),
    **_refused(
        "reasoning_budget_start_tag reasoning_budget_end_tag reasoning_budget_end_tags reasoning_budget_message",
        _SERVER_FORMAT,
        "",
        [],
    ),
}

EXTENSIONS = (
    *("temperature", "top_p", "top_k", "min_p", "seed", "presence_penalty", "frequency_penalty", "repetition_penalty"),
    *("logit_bias", "stop_token_ids", "ignore_eos", "include_reasoning", "skip_special_tokens"),
    *("include_stop_str_in_output", "structured_outputs", "json_layout", "thinking_token_budget", "min_answer_tokens"),
    *("chat_template_kwargs", "cache_salt", "priority", "timeout_s", "data_parallel_rank"),
    *("on_length", "repetition_detection", "field_confidence", "schema_in_prompt"),
)
"""The fields of a chat request that /v1/responses and /v1/messages pass on as they are."""
_AS_IN_CHAT = _honoured(EXTENSIONS, "As in a chat request.")

RESPONSES: Table = {
    **_honoured("model input instructions previous_response_id stream background store metadata max_output_tokens"),
    **_honoured("tools tool_choice parallel_tool_calls top_logprobs stop"),
    **_honoured("text", "`format`. `verbosity` is a hint."),
    **_honoured("reasoning", "`effort`. With `summary`, the whole reasoning comes as the summary."),
    **_honoured("include", "`message.output_text.logprobs` and `reasoning.encrypted_content`. The rest are hints."),
    **_AS_IN_CHAT,
    **_OPENAI_HINTS,
    **_VLLM_OTHERS,
    **_hints("client_metadata access_programs storage_routing background_options", _FOR_A_PROVIDER),
    **_hints("stream_options", "Chunks are not padded."),
    **_hints("max_tool_calls", "It limits only the tools that a server runs."),
    **_hints("truncation context_management", "Input that does not fit is refused, and never cut."),
    **_refused("conversation previous_input_messages", "Give `previous_response_id`, or the whole `input`."),
    **_refused("prompt", "The server stores no prompts. Give `instructions`."),
    **_refused("image", _TEXT_ONLY),
    **_refused("enable_response_messages", "Replies hold output items.", False),
}

MESSAGES: Table = {
    **_honoured("model messages system stop_sequences stream tools tool_choice"),
    **_honoured("max_tokens", "It is lowered to what the context has left."),
    **_honoured("thinking", "Without it, the model does not think."),
    **_honoured("output_config", "`format`. `effort` counts when the model thinks."),
    **_honoured("output_format", "The same as `output_config.format`."),
    **_AS_IN_CHAT,
    **_VLLM_OTHERS,
    **_hints("cache_control", _FOR_A_CACHE),
    **_hints("context_management", "Input that does not fit is refused, and never cut."),
    **_hints(
        "metadata service_tier speed inference_geo diagnostics user_profile_id workspace_id billing_policy "
        "fallbacks fallback_credit_token server_timeout_minutes",
        _FOR_A_PROVIDER,
    ),
    **_refused("container mcp_servers", _NO_HOSTED_TOOLS, []),
    **_refused("compaction resumption thread", "Send the whole conversation in `messages`."),
}


def screen(fields: Mapping[str, Any], table: Table) -> dict[str, Any]:
    """The honoured fields that are not null. Raises `RequestError` for one that is refused or unknown."""
    kept = {}
    for name, value in fields.items():
        if value is None:
            continue
        if (rule := table.get(name)) is None:
            raise unknown_field(name, table)
        if rule.treatment == "honoured":
            kept[name] = value
        elif rule.treatment == "refused" and value not in rule.neutral:
            only = f"can only be {json.dumps(rule.neutral[0])}" if rule.neutral else "is not supported"
            raise invalid_request(f"`{name}` {only}. {rule.note}", name)
    return kept


# Fields of one API that clients send to another, whose counterpart is not the nearest in spelling.
_COUNTERPARTS = {"input": "messages", "messages": "input", "response_format": "text", "num_predict": "max_tokens"}


def unknown_field(param: str, known: Iterable[str]) -> RequestError:
    names, meant = list(known), param.rpartition(".")[2][:64]
    counterpart = _COUNTERPARTS.get(param)
    nearest = counterpart if counterpart in names else difflib.get_close_matches(meant, names, n=1, cutoff=0)[0]
    return invalid_request(f"Unknown field `{param}`. The nearest known one is `{nearest}`.", param)
