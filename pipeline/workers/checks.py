"""The `check` subject: admission and compile by request and reply, with nothing generated."""

import json
import logging
import secrets
from collections import Counter
from collections.abc import Awaitable, Callable

import anyio
from anyio.abc import TaskStatus

from ...schemas.errors import RequestError, failure, internal_error, invalid_request
from ...schemas.grammar import Constraint
from ...schemas.status import CheckAnswer
from ...schemas.subjects import NAME_RULE, is_name, last_token_of
from ..broker.connection import Connection, Msg, Unavailable
from ..broker.layout import Streams
from .turns import TenantTurns

log = logging.getLogger(__name__)

_MAX_IN_FLIGHT = 256
_MAX_IN_FLIGHT_OF_A_TENANT = 64
_SMALL_BYTES = 16 * 1024
_LARGE_OF_A_TENANT = 2
_COMPILE_WAIT_S = 60.0


async def serve_checks(
    connection: Connection,
    subject: str,
    check: Callable[[str, Msg], Awaitable[CheckAnswer]],
    *,
    task_status: TaskStatus[None],
) -> None:
    """Answer checks until cancelled. The subject ends in a wildcard for the tenant."""
    in_flight: Counter[str] = Counter()
    large = TenantTurns(_LARGE_OF_A_TENANT, free_up_to=_SMALL_BYTES)

    async def answer(tenant: str, message: Msg) -> None:
        try:
            if not is_name(tenant):
                raise invalid_request(f"A tenant is {NAME_RULE}.")
            async with large.turn(tenant, len(message.data)):
                outcome = await check(tenant, message)
        except RequestError as error:
            outcome = CheckAnswer(ok=False, error=error.take_failure())
        except Exception:
            log.exception("a check failed")
            outcome = CheckAnswer(ok=False, error=internal_error("admission"))
        finally:
            in_flight[tenant] -= 1
            if not in_flight[tenant]:
                del in_flight[tenant]
        await _reply(connection, message, outcome)

    async def receive(message: Msg) -> None:
        if not connection.may_answer(message):
            return
        tenant = last_token_of(message.subject)
        if in_flight.total() >= _MAX_IN_FLIGHT or in_flight[tenant] >= _MAX_IN_FLIGHT_OF_A_TENANT:
            busy = failure("overloaded", "admission", "Too many checks are running. Try again.")
            await _reply(connection, message, CheckAnswer(ok=False, error=busy))
        else:
            in_flight[tenant] += 1
            tasks.start_soon(answer, tenant, message)

    async with anyio.create_task_group() as tasks, connection.subscribe(subject, receive, queue="check"):
        task_status.started()
        await anyio.sleep_forever()


async def _reply(connection: Connection, question: Msg, answer: CheckAnswer) -> None:
    try:
        if len(data := answer.encode()) > connection.max_payload:
            why = failure("too_large", "admission", "The answer is too large for one broker message.")
            data = CheckAnswer(ok=False, error=why).encode()
        await connection.publish(question.reply, data)
    except Exception:
        log.exception("the answer to a check was not sent")


async def ask_compile(streams: Streams, tenant: str, constraint: Constraint) -> CheckAnswer:
    """Have compile check a constraint. It may be too large for one message, so it is passed in the jobs stream."""
    subjects = streams.connection.subjects
    subject = streams.jobs.subject(tenant, "check", secrets.token_hex(8))
    parts = await streams.jobs.put_parts(subject, constraint.encode())
    try:
        question = json.dumps([subject, parts]).encode()
        reply = await streams.connection.request(subjects.compile_check(tenant), question, timeout=_COMPILE_WAIT_S)
    except Unavailable:
        raise RequestError("overloaded", "compile", "No compile stage answered. Try again.") from None
    finally:
        for seq in parts:
            await streams.jobs.delete(seq)
    return CheckAnswer.model_validate_json(reply.data)


async def constraint_asked_about(streams: Streams, question: bytes) -> Constraint:
    return Constraint.model_validate_json(await streams.jobs.get_parts(*json.loads(question)) or b"")
