"""Our results against plain transformers in float32. The yardstick is that library's own error in bfloat16."""

import gc
import logging
from contextlib import closing
from logging.handlers import BufferingHandler
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from transformers.utils.logging import disable_progress_bar

from headrace.stages.checkpoint import Checkpoint
from headrace.stages.decode.batch import Row
from headrace.stages.decode.model import load_model

from .rig import Finding, free_job, generate, random_words, start_engine

_SLACK = 2
_LEAST_ALLOWANCE = 1e-4


def against_transformers(rig, shape):
    config, warnings = rig.config(shape), BufferingHandler(100)
    warnings.setLevel(logging.WARNING)
    logging.getLogger("headrace").addHandler(warnings)
    model = rig.load(config, interpret=True, max_model_len=4096, kv_cache_bytes=rig.size(2**31, 2**21))
    left_out = "; ".join(record.getMessage() for record in warnings.buffer)
    yield Finding(f"{shape}: fast paths left out", left_out or "none", "none", model.supports_overlap and not left_out)

    texts = _ragged_texts(rig, config)
    logits = _paged_logits(rig, model, texts)
    said, logprobs = _sampled(rig, model, config)
    del model
    gc.collect()

    plain = rig.plain_model(config)
    rounded = _plain_logits(rig, plain, texts), _plain_logprobs(plain, said)
    exact = _plain_logits(rig, plain.float(), texts), _plain_logprobs(plain, said)
    yield _compare(f"{shape}: logits of prefill, verification and decode", logits, rounded[0], exact[0])
    yield _compare(f"{shape}: logprobs of the engine's tokens", logprobs, rounded[1], exact[1])


def two_tensor_ranks(rig, shape):
    config = rig.config(shape)
    plain, texts = rig.plain_model(config), _ragged_texts(rig, config)
    with TemporaryDirectory() as folder:
        disable_progress_bar()
        plain.save_pretrained(folder)
        options = rig.options(max_model_len=4096, kv_cache_bytes=rig.size(2**31, 2**21), tensor_parallel_size=2)
        model = load_model(Checkpoint("with random weights", Path(folder)), options)
        with closing(model.step.followers):
            logits = _paged_logits(rig, model, texts)
    rounded = _plain_logits(rig, plain, texts)
    yield _compare(f"{shape}: logits on two tensor ranks", logits, rounded, _plain_logits(rig, plain.float(), texts))


def _compare(what, found, rounded, exact):
    """By the worst position, so that one wrong row is not averaged away."""
    ours, theirs = (float((each - exact).norm(dim=1).max() / exact.norm(dim=1).mean()) for each in (found, rounded))
    allowed = max(_SLACK * theirs, _LEAST_ALLOWANCE)
    return Finding(what, f"error {ours:.2g}", f"at most {allowed:.2g}", ours <= allowed)


def _tail(rig):
    """After the prefill, each text is fed in steps of these lengths. Every position of them is compared.

    The last fills a graph so large that no context is split, which takes a kernel compiled for that case.
    """
    return rig.size((1, 4, 1, 60), (1, 4, 1))


def _ragged_texts(rig, config):
    """The prefills end before, at and after the edge of a page."""
    lengths = rig.size((1, 15, 16, 17, 255, 1500), (1, 15))
    return [random_words(config, length + sum(_tail(rig)), seed=length) for length in lengths]


def _paged_logits(rig, model, texts):
    tail = _tail(rig)
    tables = [list(range(first, model.page_count, len(texts))) for first in range(len(texts))]
    model.forward([Row(text[: -sum(tail)], 0, table, 0) for text, table in zip(texts, tables, strict=True)])
    steps, left = [], sum(tail)
    for count in tail:
        rows = [Row(text[-left:][:count], len(text) - left, tables[at], count) for at, text in enumerate(texts)]
        steps.append(model.logits(model.forward(rows)).unflatten(0, (len(texts), count)))
        left -= count
    return torch.cat(steps, 1).flatten(0, 1).cpu()


def _plain_logits(rig, plain, texts):
    return torch.cat([_last_logits(plain, text, sum(_tail(rig))) for text in texts])


def _sampled(rig, model, config):
    """A batch that shrinks through the graphs' buckets. Gives each prompt with its output, and the logprobs."""
    prompts = [random_words(config, 3 + 7 * number, seed=number) for number in range(rig.size(20, 2))]
    jobs = [
        free_job(prompt, rig.size(32, 3) + number, temperature=number % 2, top_p=0.9, seed=number, top_logprobs=0)
        for number, prompt in enumerate(prompts)
    ]
    with closing(start_engine(model, config)) as engine:
        answers = generate(engine, jobs)
    outputs = [[token for update in updates for token in update.tokens] for updates in answers]
    logprobs = [each.logprob for updates in answers for update in updates for each in update.logprobs]
    return list(zip(prompts, outputs, strict=True)), torch.tensor(logprobs)[:, None]


def _plain_logprobs(plain, said):
    return torch.cat(
        [
            _last_logits(plain, prompt + output[:-1], len(output))
            .log_softmax(1)
            .gather(1, torch.tensor(output)[:, None])
            for prompt, output in said
        ]
    )


def _last_logits(plain, tokens, count):
    inputs = torch.tensor([tokens], device=plain.device)
    return plain(input_ids=inputs, use_cache=False, logits_to_keep=count).logits[0].float().cpu()
