"""What a request has in the jobs, work and timers streams while it runs, and the deletion of it.

Invariant: a position is stored only directly after the job's last part, so none outlives the job's deletion.
"""

from contextlib import suppress

from ...schemas.work import QueuePosition, RequestHeader, WorkItem
from ..broker.layout import Streams
from ..broker.stream import Conflict

# This header tells a queue position from the parts of a job, which share its subject and may hold any bytes.
IS_POSITION = "Headrace-Place"


def memory_for_json(encoded: bytes) -> int:
    """An estimate for the parsed value: Python keeps an object for each item, and a larger one for each container."""
    return 2 * len(encoded) + 56 * encoded.count(b",") + 160 * (encoded.count(b"{") + encoded.count(b"["))


def memory_for_grammar(encoded: bytes) -> int:
    """An estimate of what a backend builds from the source."""
    return 16 * len(encoded)


async def record_position(streams: Streams, item: WorkItem, seq: int) -> None:
    """Store where the item waits in the work stream. The append fails if the request has already moved on."""
    subject = streams.jobs.subject(item.ticket.tenant, item.ticket.id)
    position, last_part = QueuePosition(item=seq, timer=item.timer), (item.grammar or item.job)[-1]
    with suppress(Conflict):
        await streams.jobs.append(subject, position.encode(), after=last_part, headers={IS_POSITION: "1"})


async def clean_up(streams: Streams, header: RequestHeader, item: WorkItem | None = None, *, own: bool = True) -> None:
    """Delete the job and the timer. Without an `item` of the caller's to ack, also take the request out of its queue.

    `own` says that the id is still this request's, so the whole subject goes, with any copies from a repeated hand-off.
    Otherwise only the parts that `item` names are deleted.
    """
    deleted = []
    if own:
        subject = streams.jobs.subject(header.tenant, header.id)
        deleted = await streams.jobs.delete_subject(subject, item.job_after if item else 0)
    if item:
        for seq in () if own else (*item.job, *item.grammar):
            await streams.jobs.delete(seq)
        await streams.timers.delete(item.timer)
        return
    for position in (QueuePosition.model_validate_json(each.data) for each in deleted if each.header(IS_POSITION)):
        await streams.timers.delete(position.timer)
        await streams.work.delete(position.item)
