"""Does the host's work for a token depend on the length of the context?

    python bench/reasoning_check.py

Sixteen constrained streams, penalties on, are still reasoning after 1,000 and after 100,000 tokens. The model costs
nothing, so all that is timed is the host. Short and long runs alternate, and each figure is the median round.
"""

import statistics
import sys
import time
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from headrace.stages.decode.engine import Engine, EngineOptions
from headrace.stages.detokenize import Detokenizer
from support.families import deploy
from support.scripted import CostFreeModel
from support.turns import matchers, open_guide, prepare, schema_format

FAMILIES = ("qwen3", "kimi_k3", "openai_gptoss", "olmo3")
CONTEXTS = (1_000, 100_000)
STREAMS = 16
ROUNDS = 15
MAX_RATIO = 1.2
THOUGHT = "If x < 3 then think again, since the final figure is off by 12.5%. " * 3


def reasoning_job(model):
    """A job, and the tokens that take it into reasoning."""
    job = prepare(
        model,
        response_format=schema_format({"type": "object"}),
        temperature=0.7,
        presence_penalty=0.1,
        frequency_penalty=0.00001,
        repetition_penalty=1.05,
        stop=["never"],
    )
    opener = model.encode(model.output_format.reasoning.opens[0]) if job.turn.start == "undecided" else []
    return job.model_copy(update={"sampling": job.sampling.model_copy(update={"max_tokens": 10**7})}), opener


def thought(model, length):
    tokens = model.encode(THOUGHT)
    return (tokens * (length // len(tokens) + 1))[:length]


def engine_step(model, context):
    job, opener = reasoning_job(model)
    free = CostFreeModel(len(model.vocabulary), set(model.encode(THOUGHT)), page_count=2**17)
    # Without drafts a step is one token a stream, whatever the context happens to repeat.
    engine = Engine(free, model.output_format, matchers(model.vocabulary).open, EngineOptions(drafts=False))
    logged = opener + thought(model, context)
    for stream in range(STREAMS):
        engine.add(str(stream), job, logged)
    while sum(len(update.tokens) for update in engine.step()) < STREAMS:
        pass

    def run(steps=20):
        before = engine.totals.output_tokens
        for _ in range(steps):
            updates = engine.step()
        assert engine.totals.output_tokens - before == steps * STREAMS
        assert not any(update.transitions or update.finish for update in updates)
        return steps

    return run


def detokenize_token(model, context):
    job, opener = reasoning_job(model)
    detokenizer = Detokenizer(job, model.output_format, call_id_seed="")
    detokenizer.feed(opener + thought(model, context))
    deltas = [[token] for token in thought(model, 200)]

    def run():
        for delta in deltas:
            detokenizer.feed(delta)
        return len(deltas)

    return run


def check_token(model, context):
    """What decode does to learn whether a token ended reasoning."""
    job, opener = reasoning_job(model)
    guide = open_guide(model, job)
    for token in opener + thought(model, context):
        guide.advance(token)
    tokens = thought(model, 2000)

    def run():
        for token in tokens:
            guide.advance(token)
        return len(tokens)

    return run


def rescan_token(model, context):
    """The baseline: look for the close in the newest token and the window before it."""
    format = model.output_format.reasoning
    history, tokens = thought(model, context), thought(model, 2000)
    close = model.encode(format.closes[0])
    width = len(close) + (format.max_header_tokens + 1 if format.header_end else 0)
    pieces, close_text = model.vocabulary.pieces, format.closes[0].encode()

    def by_id(token):
        history.append(token)
        window = history[-width:]
        return any(window[at : at + len(close)] == close for at in range(len(window) - len(close) + 1))

    def by_text(token):
        history.append(token)
        return close_text in b"".join([pieces[each] for each in history[-len(close_text) :]])

    ended = by_id if close[0] in model.vocabulary.added.values() else by_text

    def run():
        for token in tokens:
            ended(token)
        return len(tokens)

    return run


def microseconds(runs):
    times = [[] for _ in runs]
    for _ in range(ROUNDS):
        for run, seen in zip(runs, times, strict=True):
            start = time.perf_counter()
            count = run()
            seen.append((time.perf_counter() - start) / count * 1e6)
    return [statistics.median(seen) for seen in times]


def main():
    torch.set_num_threads(1)
    met = True
    print(f"{'microseconds':<32}{CONTEXTS[0]:>10,}{CONTEXTS[1]:>10,}{'ratio':>8}")
    for name in FAMILIES:
        model, long_times = deploy(name), {}
        for measure in (engine_step, detokenize_token, check_token, rescan_token):
            short, long = microseconds([measure(model, context) for context in CONTEXTS])
            print(f"{name:<15}{measure.__name__:<17}{short:>10.2f}{long:>10.2f}{long / short:>8.2f}", flush=True)
            long_times[measure] = long
            met &= measure is rescan_token or long / short <= MAX_RATIO
        met &= long_times[check_token] <= long_times[rescan_token]
    print(f"every ratio within {MAX_RATIO}, and every check no slower than its rescan: {'yes' if met else 'NO'}")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
