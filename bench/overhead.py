"""What the pipeline costs: the same requests through the engine alone and through the gateway.

First, 16 streams through NATS against float32 transformers' `generate()` on the same 16 prompts in one batch.
"""

import argparse
import gc
import json
import statistics
import time
from collections import deque

import anyio
import servers
import torch
from driver import Answer, measure, over_http, over_nats, print_table, score
from transformers import AutoModelForCausalLM, AutoTokenizer
from workloads import MODEL, NAMES, make_workload

from headrace.pipeline.config.settings import Settings
from headrace.pipeline.startup import start_up
from headrace.pipeline.workers.decode.worker import load_real_model
from headrace.schemas.request import parse_request
from headrace.stages.admission import Admission
from headrace.stages.compile.compiler import Compiler
from headrace.stages.decode.engine import Engine
from headrace.stages.grammar.matchers import Matchers


def generate_tokens_per_s(workload):
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    chats, length = [case.body["messages"] for case in workload.cases], workload.warm_up.body["max_tokens"]
    batch = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    model.generate(**batch, max_new_tokens=2, do_sample=False)
    started = time.perf_counter()
    model.generate(**batch, min_new_tokens=length, max_new_tokens=length, do_sample=False)
    return len(chats) * length / (time.perf_counter() - started)


class BareEngine:
    """The engine in this process. Its jobs are made before the clock starts, and its tokens read after it stops."""

    def __init__(self, model):
        startup = start_up(Settings(model=model, device="cpu"))
        self._vocabulary = startup.output_format.vocabulary
        self._admission = Admission(startup.checkpoint, startup.output_format, max_model_len=startup.max_model_len)
        self._engine = Engine(load_real_model(startup), startup.output_format, Matchers(self._vocabulary).open)
        gc.freeze()

    def measure(self, workload):
        warm_up, *jobs = anyio.run(self._jobs, [workload.warm_up, *workload.cases])
        self._run([warm_up], 1)
        started = time.perf_counter()
        answers = self._run(jobs, workload.streams)
        seconds = time.perf_counter() - started
        for answer in answers:
            tokens = [token for piece in answer.pieces for token in piece]
            text = b"".join(self._vocabulary.pieces[token] for token in tokens if token not in self._vocabulary.control)
            answer.pieces, answer.tokens = [text.decode(errors="replace")], len(tokens)
        return score(list(zip(workload.cases, answers, strict=True)), seconds)

    def close(self):
        self._engine.close()
        gc.unfreeze()

    async def _jobs(self, cases):
        bodies = (case.body | {"chat_template_kwargs": {"enable_thinking": False}} for case in cases)
        jobs = [self._admission.admit(parse_request(json.dumps(body).encode()), seed=0) for body in bodies]
        if not jobs[0].constraint:
            return jobs
        async with Compiler(self._vocabulary) as compiler:
            return [job.model_copy(update={"grammar": await compiler.compile(job.constraint)}) for job in jobs]

    def _run(self, jobs, streams):
        waiting, answers, running = deque(jobs), [], 0
        while waiting or running:
            while waiting and running < streams:
                self._engine.add(str(len(answers)), waiting.popleft())
                answers.append(Answer())
                running += 1
            for update in self._engine.step():
                answer = answers[int(update.key)]
                answer.hear(update.tokens)
                if update.finish or update.failure:
                    answer.ending, running = update.finish or update.failure.code, running - 1
        return answers


def against_generate(server, seed):
    workload = make_workload("chat", f"generate {seed}", count=16)
    theirs, ours = generate_tokens_per_s(workload), measure(over_nats(server.nats_url), workload).tokens_per_s
    yield f"{theirs:.0f}", f"{ours:.0f}", f"{ours / theirs:.1f}"


def against_engine(server, model, names, seed, rounds):
    engine = BareEngine(model)
    for name in names:
        bare, served = [], []
        for turn in range(rounds):
            workload = make_workload(name, f"overhead {seed} {turn}", short=model != MODEL)
            bare.append(engine.measure(workload).rate)
            served.append(measure(over_http(server.url, model), workload).rate)
        alone, through = statistics.mean(bare), statistics.mean(served)
        yield f"`{name}`", f"{alone:.3g}", f"{through:.3g}", f"{1 - through / alone:.0%}"
    engine.close()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=[name for name in NAMES if name != "document"])
    parser.add_argument("--model", default=MODEL, help="another one gets a third of the requests")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=2, help="of the engine and the gateway in turn")
    args = parser.parse_args()
    with servers.headrace(model=args.model) as server:
        if args.model == MODEL:
            header = ["`generate()`, tokens/s", "Through NATS, tokens/s", "Ratio"]
            print_table(header, against_generate(server, args.seed))
        header = ["Workload", "Engine alone", "Through the gateway", "Cost"]
        print_table(header, against_engine(server, args.model, args.workloads, args.seed, args.rounds))


if __name__ == "__main__":
    main()
