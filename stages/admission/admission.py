"""Joins a request's prompt, sampling and tools into a job, and refuses what does not fit together."""

from ...parsers.output_format import OutputFormat
from ...parsers.tool_grammar import turn_constraint
from ...schemas.errors import invalid_request, over_context
from ...schemas.job import Job
from ...schemas.messages import NamedToolChoice
from ...schemas.request import Request
from ...schemas.tokenizing import TokenAnswer, TokenQuestion
from ...schemas.turn import Turn
from ..checkpoint import Checkpoint
from .finishing import check_finishing
from .prompt import Prompt, PromptBuilder
from .sampling import resolve_sampling, sampling_defaults
from .tokenizing import answer_about_tokens
from .tools import callable_tools, requires_call

_MOST_DEFAULT_ANSWER_TOKENS = 1024


class Admission:
    def __init__(self, checkpoint: Checkpoint, output_format: OutputFormat, *, max_model_len: int) -> None:
        self._checkpoint, self._output_format = checkpoint, output_format
        self._max_model_len = max_model_len
        self._prompts = PromptBuilder(checkpoint, output_format, max_model_len=max_model_len)
        self._defaults = sampling_defaults(checkpoint.generation_config)
        format, vocabulary = output_format.reasoning, output_format.vocabulary
        self._marker_tokens = len(vocabulary.encode(format.opens[0] + format.forced_closing)) if format else 0

    def template_findings(self) -> tuple[str, ...]:
        return self._prompts.template.findings()

    def tokenize(self, question: TokenQuestion) -> TokenAnswer:
        return answer_about_tokens(question, self._prompts, self._checkpoint, self._output_format.vocabulary)

    def admit(self, request: Request, *, seed: int) -> Job:
        """`seed` is used if the request has none. Raises `RequestError`."""
        output_format, vocabulary = self._output_format, self._output_format.vocabulary
        tools = callable_tools(request)
        check_finishing(request, has_tools=bool(tools))
        prompt = self._prompts.build(request)
        max_tokens = self._max_tokens(request, len(prompt.tokens))
        sampling = resolve_sampling(request, self._defaults, len(vocabulary), max_tokens=max_tokens, seed=seed)
        if prompt.stop and not request.ignore_eos:
            sampling = sampling.model_copy(update={"stop": (*sampling.stop, prompt.stop)})
        budget = 0 if prompt.thinking_off else request.thinking_token_budget
        turn = Turn(
            start=prompt.start,
            trim_start=prompt.trim_start,
            thinking_token_budget=budget,
            min_answer_tokens=self._answer_room(request, budget, max_tokens),
            answer=request.constraint,
            tools=tools,
            tool_required=requires_call(request),
            parallel_tool_calls=request.parallel_tool_calls and not isinstance(request.tool_choice, NamedToolChoice),
        )
        if self._answers_at_once(turn, prompt, max_tokens):
            turn = turn.model_copy(update={"start": "answer"})
        constraint = request.constraint
        if constraint and (sampling.close_on_length or sampling.repetition):
            constraint = constraint.model_copy(update={"closable": True})
        if tools:
            if output_format.tools is None:
                message = "This deployment knows no tool-call format for its model. Its operator can name one with "
                raise invalid_request(message + "--tool-call-parser.", "tools")
            constraint = turn_constraint(turn, output_format.tools, vocabulary, request.json_layout)
        return Job(prompt=prompt.tokens, sampling=sampling, turn=turn, constraint=constraint)

    def _max_tokens(self, request: Request, prompt_tokens: int) -> int:
        room = self._max_model_len - prompt_tokens
        limit = "max_completion_tokens" if request.max_completion_tokens else "max_tokens"
        wanted = {limit: None if request.fit_max_tokens else request.token_limit, "min_tokens": request.min_tokens}
        for param, count in wanted.items():
            if count and count > room:
                detail = f"The prompt has {prompt_tokens}, so `{param}` can be {room} at most."
                raise over_context(self._max_model_len, detail, param)
        if request.token_limit and (request.min_answer_tokens or 0) > request.token_limit:
            raise invalid_request(f"`min_answer_tokens` is above `{limit}`.", "min_answer_tokens")
        return min(request.token_limit or room, room)

    def _answer_room(self, request: Request, budget: int | None, max_tokens: int) -> int:
        """How many of `max_tokens` are kept for the answer, by closing reasoning early."""
        if request.min_answer_tokens is not None:
            return request.min_answer_tokens
        # A request that continues unconstrained text may want only the next piece of reasoning, and no answer.
        continues = (request.messages is None or request.continue_final_message) and not request.constraint
        if self._output_format.reasoning is None or continues:
            return 0
        if budget is not None and budget + self._marker_tokens < max_tokens:
            return 0
        return min(max_tokens // 4, _MOST_DEFAULT_ANSWER_TOKENS)

    def _answers_at_once(self, turn: Turn, prompt: Prompt, max_tokens: int) -> bool:
        """Whether a constrained turn must skip reasoning, although its prompt would let the model open it."""
        format = self._output_format.reasoning
        if turn.start != "undecided" or format is None or not (turn.answer or turn.tool_required):
            return False
        if not prompt.opens_turn:
            return True
        if format.header_end or format.answer_open:
            return False  # In this format the model must write a header or a wrapper before any answer.
        no_room = turn.min_answer_tokens and turn.min_answer_tokens + self._marker_tokens >= max_tokens
        return bool(no_room) or turn.thinking_token_budget == 0
