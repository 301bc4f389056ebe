"""The three speed targets, measured on the engine with no broker."""

import gc
import statistics
import sys
import time
from contextlib import closing

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile
from transformers import ContinuousBatchingConfig, GenerationConfig
from transformers.generation.continuous_batching.continuous_api import WorkloadHints

from headrace.schemas.grammar import Constraint, Grammar
from headrace.schemas.job import Job, Sampling
from headrace.schemas.turn import Turn

from .rig import MARKERS, Finding, free_job, generate, random_words, start_engine, step

_ROUNDS = 3
_WAITS = {"cudaStreamSynchronize", "cudaEventSynchronize"}
_MEMORY_FOR_CONTEXTS = 0.84  # The rest of the default 0.9 is for weights and working memory.


def one_stream(rig, shape):
    config, tokens = rig.config(shape), rig.size(128, 4)
    ceiling = _bandwidth(rig) / _bytes_read_for_a_token(rig, config)
    with closing(start_engine(rig.load(config, max_model_len=1024), config)) as engine:
        engine.add("only", free_job(random_words(config, 32, seed=0), 900))

        def run():
            goal = engine.totals.output_tokens + tokens
            while engine.totals.output_tokens < goal:
                step(engine)

        rate = tokens / _median_seconds(run)
    figure = f"{rate / ceiling:.0%} ({rate:.0f} of {ceiling:.0f} tokens/s)"
    yield Finding(f"{shape}: one stream, share of the bandwidth ceiling", figure, "70%", rate >= 0.7 * ceiling)


def many_streams(rig, shape):
    config, streams, tokens = rig.config(shape), rig.size(64, 2), rig.size(256, 4)
    prompts = [random_words(config, rig.size(128, 4), seed) for seed in range(streams)]
    with closing(start_engine(rig.load(config, max_model_len=512), config)) as engine:
        jobs = [free_job(prompt, tokens) for prompt in prompts]
        ours = streams * tokens / _median_seconds(lambda: generate(engine, jobs))
    # The peer takes far longer, so a run that is stopped early still leaves our figure.
    print(f"{shape}: {streams} streams gave {ours:.0f} tokens/s; timing transformers", file=sys.stderr, flush=True)
    engine = None
    gc.collect()
    torch.cuda.empty_cache()
    seconds, attention = _continuous_batching(rig, config, prompts, tokens)
    theirs = streams * tokens / seconds
    figure = f"{ours / theirs:.1f} times ({ours:.0f} and {theirs:.0f} tokens/s)"
    what = f"{shape}: {streams} streams, against transformers with {attention}"
    yield Finding(what, figure, "2 times", ours >= 2 * theirs)


def long_reasoning(rig, shape):
    streams, context, steps = rig.size(64, 2), rig.size(32_000, 100), rig.size(100, 4)
    # The first streams decode while the last are still being read.
    length = context + streams * context // 1500 + 2 * steps + 100
    config = rig.config(shape)
    layer_bytes = streams * length * 2 * config.num_key_value_heads * config.head_dim * rig.dtype.itemsize
    memory = 2**30 if rig.rehearsal else torch.cuda.get_device_properties(0).total_memory
    layers = min(config.num_hidden_layers, max(1, int(memory * _MEMORY_FOR_CONTEXTS / layer_bytes)))
    config = rig.config(shape, num_hidden_layers=layers)

    with closing(start_engine(rig.load(config, max_model_len=length), config)) as engine:
        for seed in range(streams):
            engine.add(str(seed), _reasoning_job(config, length, seed), random_words(config, context, seed))
        while len(step(engine)) < streams:
            if engine.idle or engine.totals.preemptions or engine.load().waiting:
                raise RuntimeError("the streams do not fit in the GPU's memory together")
        for _ in range(steps):
            step(engine)
        with profile(activities=[rig.size(ProfilerActivity.CUDA, ProfilerActivity.CPU)]) as trace:
            said = sum(len(update.tokens) for _ in range(steps) for update in step(engine))
    if said != streams * steps:
        raise RuntimeError("some streams sat steps out")
    events, device = trace.events(), rig.size(DeviceType.CUDA, DeviceType.CPU)
    busy = busy_share([(each.time_range.start, each.time_range.end) for each in events if each.device_type == device])
    waits = sum(each.name in _WAITS for each in events) / steps
    what = f"{shape} in {layers} layers: {streams} constrained streams at {context:,} tokens"
    yield Finding(f"{what}, GPU busy", f"{busy:.1%}", "95%", busy >= 0.95)
    yield Finding(f"{what}, synchronisations a step", f"{waits:.2f}", "1", waits == 1)


def busy_share(spans):
    """How much of the time from the first start to the last end lies within some span."""
    spans = sorted(spans)
    covered, reached = 0, spans[0][0]
    for start, end in spans:
        covered += max(0, end - max(start, reached))
        reached = max(reached, end)
    return covered / (reached - spans[0][0])


def _reasoning_job(config, length, seed):
    prompt = (*random_words(config, 15, seed), MARKERS["<think>"])
    answer = Constraint(kind="regex", source="[0-9]+", param="regex")
    never_close = {MARKERS["</think>"]: -100.0}
    return Job(
        prompt=prompt,
        sampling=Sampling(
            max_tokens=length - len(prompt), temperature=0.6, top_k=20, top_p=0.95, seed=seed, logit_bias=never_close
        ),
        turn=Turn(start="reasoning", answer=answer),
        constraint=answer,
        grammar=Grammar(backend="llguidance", syntax="lark", source="start: /[0-9]+/"),
    )


def _continuous_batching(rig, config, prompts, tokens):
    """Set up as by `generate_batch`. Only the generating is timed, and not the making of its cache and graphs.

    Gives the seconds, and the attention that it chose: flash attention where it finds any, which is much quicker.
    """
    plain = rig.plain_model(config, "sdpa")
    hints = WorkloadHints(max_prompt_length=len(prompts[0]), max_generated_length=tokens, num_requests=len(prompts))
    greedy = GenerationConfig(max_new_tokens=tokens, do_sample=False, eos_token_id=-1)
    settings = {"generation_config": greedy, "workload_hints": hints}
    if rig.rehearsal:
        settings["continuous_batching_config"] = ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=32)
    with plain.continuous_batching_context_manager(**settings) as manager:

        def run():
            manager.add_requests(inputs=prompts, max_new_tokens=tokens)
            for _ in prompts:
                result = manager.get_result(timeout=120)
                if result is None or len(result.generated_tokens) != tokens:
                    raise RuntimeError(f"transformers did not finish a request: {result and result.error}")

        return _median_seconds(run), plain.config._attn_implementation.rpartition("|")[2]


def _bandwidth(rig):
    """The speed of a large copy, in bytes read and written each second."""
    source = torch.rand(rig.size(2**29, 2**10), device=rig.device)
    target, copies = torch.empty_like(source), 20

    def run():
        for _ in range(copies):
            target.copy_(source)
        rig.wait()

    return copies * 2 * source.nbytes / _median_seconds(run)


def _bytes_read_for_a_token(rig, config):
    """The layers and the output matrix. The embedding's one row and the short context are left out."""
    heads = 2 * config.num_attention_heads + 2 * config.num_key_value_heads
    layer = heads * config.head_dim + 3 * config.intermediate_size
    return config.hidden_size * (config.num_hidden_layers * layer + config.vocab_size) * rig.dtype.itemsize


def _median_seconds(run):
    run()
    times = []
    for _ in range(_ROUNDS):
        started = time.perf_counter()
        run()
        times.append(time.perf_counter() - started)
    return statistics.median(times)
