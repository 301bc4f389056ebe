"""Finds whether a prompt leaves the model before, inside or after its reasoning. Admission stores that in the job."""

from ..schemas.turn import Start
from .formats import ReasoningFormat
from .scanner import BLANKS


def read_start(format: ReasoningFormat, prompt: str, *, since: int) -> Start:
    """`since` is where the model's own text begins. Only a marker in that text, or right before it, counts."""
    floor = len(prompt[:since].rstrip(BLANKS))
    closed: Start = "answer" if format.header_end else "closed"
    markers: list[tuple[str, Start]] = [
        *((marker + (format.header_end or ""), closed) for marker in format.closes),
        *((marker, "reasoning") for marker in format.opens),
    ]
    if format.answer_open:
        markers.append((format.answer_open, "answer"))
    ends = [
        (found + len(text), start)
        for marker, start in markers
        if (found := prompt.rfind(text := marker.strip(BLANKS), max(floor - len(marker.strip(BLANKS)), 0))) >= 0
    ]
    if not ends:
        return "answer" if prompt[since:].strip(BLANKS) else "undecided"
    end, start = max(ends)
    if start == "closed" and prompt[end:] and (prompt[end:].strip(BLANKS) or not format.answer_open):
        return "answer"
    return start
