"""The `check` subject: admission and compile by request and reply, with nothing generated."""

import json
import logging
import secrets
from collections.abc import Awaitable, Callable

import anyio
from anyio.abc import TaskStatus

from ...schemas.errors import RequestError, failure, invalid_request
from ...schemas.grammar import Constraint
from ...schemas.status import CheckAnswer
from ...schemas.subjects import NAME_RULE, is_name
from ..broker.connection import Connection, Msg, Unavailable
from ..broker.layout import Streams
from ..requests.log import broke

log = logging.getLogger(__name__)

COMPILE_CHECKS = "check.compile"
_MAX_IN_FLIGHT = 64
_COMPILE_WAIT_S = 60.0


async def serve_checks(
    connection: Connection,
    subject: str,
    check: Callable[[str, bytes], Awaitable[CheckAnswer]],
    *,
    task_status: TaskStatus[None],
) -> None:
    """Answer `<subject>.<tenant>` until cancelled."""
    in_flight = 0

    async def answer(message: Msg) -> None:
        nonlocal in_flight
        tenant = message.subject.rpartition(".")[2]
        try:
            if not is_name(tenant):
                raise invalid_request(f"A tenant is {NAME_RULE}.")
            outcome = await check(tenant, message.data)
        except RequestError as error:
            outcome = CheckAnswer(ok=False, error=error.failure)
        except Exception:
            log.exception("a check failed")
            outcome = CheckAnswer(ok=False, error=broke("admission"))
        finally:
            in_flight -= 1
        await _reply(connection, message, outcome)

    async def receive(message: Msg) -> None:
        nonlocal in_flight
        if not connection.may_answer(message):
            return
        if in_flight >= _MAX_IN_FLIGHT:
            busy = failure("overloaded", "admission", "Too many checks are running. Try again.")
            await _reply(connection, message, CheckAnswer(ok=False, error=busy))
        else:
            in_flight += 1
            tasks.start_soon(answer, message)

    async with (
        anyio.create_task_group() as tasks,
        connection.subscribe(connection.subjects.of(subject, "*"), receive, queue="check"),
    ):
        task_status.started()
        await anyio.sleep_forever()


async def ask_compile(streams: Streams, tenant: str, constraint: Constraint) -> CheckAnswer:
    """A constraint can outgrow a message, so it travels through the jobs stream."""
    subjects = streams.connection.subjects
    subject = subjects.of("job", tenant, "check", secrets.token_hex(8))
    parts = await streams.jobs.put_parts(subject, constraint.encode())
    try:
        question = json.dumps([subject, parts]).encode()
        reply = await streams.connection.request(subjects.of(COMPILE_CHECKS, tenant), question, timeout=_COMPILE_WAIT_S)
    except Unavailable:
        raise RequestError("overloaded", "compile", "No compile stage answered. Try again.") from None
    finally:
        for seq in parts:
            await streams.jobs.delete(seq)
    return CheckAnswer.model_validate_json(reply.data)


async def constraint_asked_about(streams: Streams, question: bytes) -> Constraint:
    return Constraint.model_validate_json(await streams.jobs.get_parts(*json.loads(question)) or b"")


async def _reply(connection: Connection, message: Msg, answer: CheckAnswer) -> None:
    await connection.publish(message.reply, answer.encode())
