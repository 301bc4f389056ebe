"""Models and set-up hooks for stages that are about to be harmed. They run inside the stage's process."""

import os
import re
import signal
import threading
import time
from collections import Counter
from dataclasses import replace

import anyio
import torch

from headrace.stages.decode.progress import LAYERS_RUN
from support.scripted import CostFreeModel

POISON = 7  # A token id that no test's text contains.


def paced_model(startup, wait_s=0.005, step_tokens=8192, kind=CostFreeModel):
    """Writes letters for ever, as a function of the last token and its position, at a steady pace."""
    torch.set_num_threads(1)  # As the CPU backend does. Threads that spin for each other crawl on a busy machine.
    vocabulary = startup.checkpoint.vocabulary
    letters = [vocabulary.encode(letter)[0] for letter in "abcdefghijklmnopqrstuvwxyz"]
    return kind(len(vocabulary), letters, wait_s=wait_s, step_tokens=step_tokens)


def instant_model(startup):
    return paced_model(startup, wait_s=0)


def wordy_model(startup):
    """Repeats the last added token, which a test can make as long as it likes."""
    vocabulary = startup.checkpoint.vocabulary
    return CostFreeModel(len(vocabulary), [max(vocabulary.added.values())])


def slow_step_model(startup):
    """One step outlasts several leases, as a long prefill may."""
    return paced_model(startup, wait_s=3 * startup.settings.lease)


class _Dawdling(CostFreeModel):
    """Slow until the file `hurry` exists, so that a fault is sure to find its requests running."""

    steps = 0

    def forward(self, rows):
        self.steps += 1
        self.wait_s = 0 if self.hurry.exists() else 0.02 if self.steps < 20 else 0.2
        return super().forward(rows)


def dawdling_model(startup, kind=_Dawdling):
    model = paced_model(startup, kind=kind)
    model.hurry = startup.settings.data_dir / "hurry"
    return model


class _Poisonable(_Dawdling):
    def forward(self, rows):
        if any(POISON in row.tokens for row in rows):
            self.hurry.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return super().forward(rows)


def poisonable_model(startup):
    return dawdling_model(startup, kind=_Poisonable)


class _Hanging(_Dawdling):
    """Hangs once the file `hang` exists."""

    def forward(self, rows):
        if self.hurry.with_name("hang").exists():
            threading.Event().wait()
        return super().forward(rows)


def hanging_model(startup):
    return dawdling_model(startup, kind=_Hanging)


class _HangingOnDemand(CostFreeModel):
    def forward(self, rows):
        if self.hang.exists():
            threading.Event().wait()
        return super().forward(rows)


def model_that_hangs_on_demand(startup):
    """Paced, until the file `hang-<its process id>` exists."""
    model = paced_model(startup, kind=_HangingOnDemand)
    model.hang = startup.settings.data_dir / f"hang-{os.getpid()}"
    return model


def delete_logs_at_once():
    """A worker that was frozen for a few seconds then wakes to find its request's log gone."""
    from headrace.pipeline.storage import cleaner
    from headrace.pipeline.workers import reaper

    cleaner._GRACE_S, reaper._CALLS_UNTIL_GONE = 0, 2


def patient_routing():
    """On a busy machine a heartbeat or a pull can be late, and the request would rightly go to another worker."""
    from headrace.pipeline.broker.partitions import DecodePartitions
    from headrace.pipeline.routing import router

    router._FRESH_S = DecodePartitions._HEAD_START_S = 60


class _Deep(CostFreeModel):
    """A step takes `wait_s`, spread over its layers."""

    def forward(self, rows):
        wait_s, self.wait_s = self.wait_s, 0
        for _ in range(100 if wait_s else 0):
            time.sleep(wait_s / 100)
            LAYERS_RUN.value += 1
        return super().forward(rows)


def deep_model(startup):
    """Its first step outlasts the step timeout."""
    return paced_model(startup, wait_s=2 * startup.settings.step_timeout, kind=_Deep)


def hang_detokenizer():
    from headrace.pipeline.workers import interrupter
    from headrace.stages.detokenize import Detokenizer

    build, feed, interrupter._CPU_S = Detokenizer.__init__, Detokenizer.feed, 0.3

    def build_and_note(self, job, *args, **options):
        build(self, job, *args, **options)
        self.feed = (lambda *_: re.match("(a+)+b", "a" * 99)) if POISON in job.prompt else feed.__get__(self)

    Detokenizer.__init__ = build_and_note


def poison_admission():
    from headrace.stages.admission import Admission

    admit = Admission.admit

    def admit_or_die(self, request, **options):
        if request.prompt == [POISON]:
            os.kill(os.getpid(), signal.SIGKILL)
        return admit(self, request, **options)

    Admission.admit = admit_or_die


def hold_up_admission():
    """A prompt that begins with the poison takes for ever to admit."""
    from headrace.stages.admission import Admission

    admit = Admission.admit

    def admit_or_wait(self, request, **options):
        return threading.Event().wait() if request.prompt[0] == POISON else admit(self, request, **options)

    Admission.admit = admit_or_wait


def gate_admission(folder):
    """A prompt that begins with the poison makes the file `waiting`, and is admitted once that has been removed."""
    from headrace.stages.admission import Admission

    admit = Admission.admit

    def wait_and_admit(self, request, **options):
        if request.prompt[0] == POISON and not (passed := folder / f"passed-{request.prompt[1]}").exists():
            passed.touch()
            (folder / "waiting").touch()
            while (folder / "waiting").exists():
                time.sleep(0.02)
        return admit(self, request, **options)

    Admission.admit = wait_and_admit


def poison_parsing():
    from headrace.pipeline.workers import admission

    parse = admission.parse_request

    def parse_or_die(body):
        if b"[%d]" % POISON in body:
            os.kill(os.getpid(), signal.SIGKILL)
        return parse(body)

    admission.parse_request = parse_or_die


def poison_detokenizer():
    """It dies some way into the answer, as it would of something in the text."""
    from headrace.stages.detokenize import Detokenizer

    build, feed = Detokenizer.__init__, Detokenizer.feed

    def build_and_note(self, job, *args, **options):
        build(self, job, *args, **options)
        self.is_poisoned = POISON in job.prompt

    def feed_or_die(self, *args):
        events = feed(self, *args)
        if self.is_poisoned and self.completion_tokens > 10:
            os.kill(os.getpid(), signal.SIGKILL)
        return events

    Detokenizer.__init__, Detokenizer.feed = build_and_note, feed_or_die


def break_detokenizer():
    from headrace.stages.detokenize import Detokenizer

    build = Detokenizer.__init__

    def build_or_raise(self, job, *args, **options):
        if POISON in job.prompt:
            raise RuntimeError("secret detail")
        build(self, job, *args, **options)

    Detokenizer.__init__ = build_or_raise


def start_four_at_a_time():
    """Detokenize fails a request that it starts while four others are starting."""
    from headrace.pipeline.workers import detokenize

    load, detokenize._ACTIVE, starting = detokenize.DetokenizeWorker.load_job, 4, set()

    async def load_slowly(self, item):
        assert len(starting) < 4
        starting.add(item.ticket.id)
        await anyio.sleep(0.02)
        starting.remove(item.ticket.id)
        return await load(self, item)

    detokenize.DetokenizeWorker.load_job = load_slowly


def stop_logging_at_the_cut():
    """A request whose id ends in `-N` gets N tokens into its log and no more, so a kill finds it exactly there."""
    from headrace.pipeline.workers.decode.token_writer import TokenWriter

    take, taken = TokenWriter.take, Counter()

    def take_up_to_the_cut(self, update):
        room = int(self._header.id.rpartition("-")[2]) - taken[self]
        taken[self] += len(update.tokens)
        if room > 0:
            transitions = update.transitions if len(update.tokens) <= room else []
            take(self, replace(update, tokens=update.tokens[:room], transitions=transitions, finish=None))

    TokenWriter.take = take_up_to_the_cut


def remove_fences():
    """Appends no longer name the record that they follow."""
    from headrace.pipeline.broker.stream import Stream
    from headrace.pipeline.workers.decode.token_writer import TokenWriter

    append = Stream.append

    async def append_unfenced(self, subject, data, *, after, headers=None, **options):
        if after:
            return await self.add(subject, data, headers)
        return await append(self, subject, data, after=after, headers=headers, **options)

    async def assume_ownership(self):
        pass

    Stream.append, TokenWriter.check_ownership = append_unfenced, assume_ownership


def with_little_memory():
    """One job of a tenant is loaded at a time, a reader holds one message, and a response holds 64 KB of logprobs.

    A tenant's open calls hold 2 MiB, one of them reads records at a time, and a batch's lines hold 2 KiB.
    """
    from headrace.pipeline.broker import connection
    from headrace.pipeline.gateway import bodies, calls, kept_logprobs
    from headrace.pipeline.gateway.batches import runner
    from headrace.pipeline.workers import memory_budget

    memory_budget._LIMIT_BYTES = connection._MOST_UNREAD_BYTES = 1
    kept_logprobs._FREE_BYTES, kept_logprobs._BYTES_OF_A_TENANT, kept_logprobs._BYTES_OF_A_CALL = 0, 1, 64_000
    bodies._MAX_OPEN_BYTES, bodies._PIECE_BYTES = 2 * 2**20, 1024
    calls._READS_OF_A_TENANT, runner._BYTES_OF_A_PLACE = 1, 16


def with_held_replies(folder):
    """A gateway with little memory. It notes each stored response with logprobs that it builds, and waits on `hold`."""
    from headrace.pipeline.gateway.responses import ResponseRoutes

    async def encode(self, found, *rest, original=ResponseRoutes._encode):
        if found.response.logprobs:
            with (folder / "built").open("a") as built:
                built.write("x")
            while (folder / "hold").exists():  # noqa: ASYNC110
                await anyio.sleep(0.02)
        return await original(self, found, *rest)

    with_little_memory()
    ResponseRoutes._encode = encode
