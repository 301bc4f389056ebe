"""Checks that a job whose answer is to be closed in time has room for its shortest answer."""

from ...parsers.output_format import OutputFormat
from ...schemas.errors import Failure, failure
from ...schemas.grammar import Grammar
from ...schemas.job import Job
from ..grammar.outline import Outline, tokens_of


def with_room(job: Job, grammar: Grammar, output_format: OutputFormat) -> Grammar | Failure:
    """The grammar with its `shortest_tokens`, or the refusal."""
    if not (job.sampling.close_on_length and grammar.outline):
        return grammar
    outline = Outline(grammar.outline)
    needed = shortest = len(tokens_of(outline.shortest_ending(outline.start), output_format.vocabulary))
    if job.turn.start == "reasoning":
        needed += len(output_format.table(gated=True, tools=False).closing)
    if needed > job.sampling.max_tokens:
        message = f"The shortest valid answer takes {needed} tokens, and `max_tokens` leaves {job.sampling.max_tokens}."
        return failure("invalid_request", "compile", message, "max_tokens")
    return grammar.model_copy(update={"shortest_tokens": shortest})
