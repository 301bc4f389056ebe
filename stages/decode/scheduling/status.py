"""A request's status in the engine, and every transition that it can make. Only `Scheduler` changes a status.

A waiting request is queued and has no pages; a running one is in the batch. Either is blocked until its next
lookahead or mask is ready: it can be prefilled, but not sampled. A request starts as WAITING_BLOCKED.
"""

from enum import IntEnum


class RequestStatus(IntEnum):
    WAITING_BLOCKED, WAITING, RUNNING_BLOCKED, RUNNING, FINISHED = range(5)


# Each step reads these for every request, and Python 3.11 is slow to look a member up on its enum.
WAITING_BLOCKED, WAITING, RUNNING_BLOCKED, RUNNING, FINISHED = RequestStatus

# Each event maps the status before it to the status after it. In any other status it is a bug, and raises KeyError.
ADMIT = {WAITING: RUNNING, WAITING_BLOCKED: RUNNING_BLOCKED}
PREEMPT = {RUNNING: WAITING, RUNNING_BLOCKED: WAITING_BLOCKED}
BLOCK = {RUNNING: RUNNING_BLOCKED}
UNBLOCK = {RUNNING_BLOCKED: RUNNING, WAITING_BLOCKED: WAITING}
FINISH = {WAITING_BLOCKED: FINISHED, WAITING: FINISHED, RUNNING_BLOCKED: FINISHED, RUNNING: FINISHED}
