"""Qwen3-shaped models with random weights, on the product's own loader and engine."""

import re
from dataclasses import dataclass
from pathlib import Path
from string import ascii_lowercase
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import torch
from transformers import AutoModelForCausalLM, Qwen3Config

from headrace.parsers.output_format import resolve_output_format
from headrace.parsers.vocabulary import Vocabulary
from headrace.schemas.job import Job, Sampling
from headrace.stages.checkpoint import Checkpoint
from headrace.stages.decode.engine import Engine, EngineOptions
from headrace.stages.decode.model import ModelOptions
from headrace.stages.decode.model.load import assemble, choose_backend

MARKERS = {"<|im_end|>": 256, "<think>": 257, "</think>": 258}
_FIRST_WORD = 259
_COMMON = {"vocab_size": 151_936, "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 40_960}
_SHAPES = {
    "0.6B": {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28, "num_attention_heads": 16},
    "8B": {"hidden_size": 4096, "intermediate_size": 12_288, "num_hidden_layers": 36, "num_attention_heads": 32},
}
_TOY = {
    "vocab_size": 320,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
}


class Finding(NamedTuple):
    what: str
    figure: str
    target: str
    met: bool


@dataclass(frozen=True)
class Rig:
    """A rehearsal runs the same code on the CPU, with toy sizes."""

    rehearsal: bool

    @property
    def device(self):
        return torch.device("cpu" if self.rehearsal else "cuda:0")

    @property
    def dtype(self):
        return torch.float32 if self.rehearsal else torch.bfloat16

    def size(self, real, toy):
        return toy if self.rehearsal else real

    def config(self, shape, **changes):
        sizes = _COMMON | _SHAPES[shape] | changes | self.size({}, _TOY)
        rope = {"rope_type": "default", "rope_theta": 1e6}
        return Qwen3Config(**sizes, tie_word_embeddings=shape == "0.6B", rope_parameters=rope)

    def plain_model(self, config, attention="eager"):
        """Transformers' own. The same configuration gives the same weights."""
        torch.manual_seed(0)
        with self.device:
            model = AutoModelForCausalLM.from_config(config, dtype=self.dtype, attn_implementation=attention)
        for parameter in model.requires_grad_(False).parameters():
            if parameter.ndim == 1:  # Norms start as ones, which would hide their omission.
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
        return model.eval()

    def options(self, **options):
        return ModelOptions(
            **options
            | self.size({"dtype": "bfloat16"}, {"dtype": "float32", "device": "cpu", "threads": 1, "kernels": False})
        )

    def load(self, config, *, interpret=False, **options):
        """With `interpret`, a rehearsal runs the GPU's kernels too, under Triton's slow interpreter."""
        chosen = self.options(**options)
        with TemporaryDirectory() as folder:
            config.to_json_file(Path(folder, "config.json"), use_diff=False)
            checkpoint = Checkpoint("with random weights", Path(folder))
            if self.rehearsal and interpret:
                from support.gpu import UncapturedBackend

                backend = UncapturedBackend(self.dtype, ModelOptions(**options))
            else:
                backend = choose_backend(checkpoint, chosen)
            return assemble(checkpoint, self.plain_model(config), backend, chosen)

    def wait(self):
        if not self.rehearsal:
            torch.cuda.synchronize()


def random_words(config, count, seed):
    return np.random.default_rng(seed).integers(_FIRST_WORD, config.vocab_size, count).tolist()


def made_up_word(number):
    return " " + "".join(ascii_lowercase[number // 26**place % 26] for place in range(4))


def free_job(prompt, tokens, **sampling):
    return Job(prompt=tuple(prompt), sampling=Sampling(max_tokens=tokens, ignore_eos=True, **sampling))


def start_engine(model, config):
    """Without drafts and shared prefixes: random weights repeat themselves, which would flatter both."""
    output_format = resolve_output_format(_vocabulary(config.vocab_size), None, reasoning_parser="qwen3")
    return Engine(model, output_format, _no_matcher, EngineOptions(drafts=False, prefix_caching=False))


def step(engine):
    updates = engine.step()
    if failures := [update.failure for update in updates if update.failure]:
        raise RuntimeError(f"a request failed: {failures[0]}")
    return updates


def generate(engine, jobs):
    """Each job's updates."""
    updates = {str(number): [] for number in range(len(jobs))}
    for key, job in zip(updates, jobs, strict=True):
        engine.add(key, job)
    while not engine.idle:
        for update in step(engine):
            updates[update.key].append(update)
    return list(updates.values())


def _no_matcher(grammar):
    raise RuntimeError("a stream left its reasoning")


def _vocabulary(size):
    def encode(text):
        parts = re.split(f"({'|'.join(map(re.escape, MARKERS))})", text)
        return [token for part in parts for token in ([MARKERS[part]] if part in MARKERS else part.encode())]

    texts = [*MARKERS, *map(made_up_word, range(size - _FIRST_WORD))]
    pieces = (*(bytes([byte]) for byte in range(256)), *(text.encode() for text in texts))
    ends = frozenset([MARKERS["<|im_end|>"]])
    return Vocabulary(pieces, MARKERS, ends, ends, encode)
