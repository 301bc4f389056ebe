"""How far each weight format moves a model's predictions from float32 transformers', as mean KL divergence.

The texts are this project's own prose, code and JSON, which no model has learnt by heart. Each chunk is scored on its
second half, as llama.cpp's `llama-perplexity` scores it.
"""

import argparse
import gc
import re
import struct
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import torch
from driver import print_table
from transformers import AutoModelForCausalLM, AutoTokenizer
from workloads import MODEL

from headrace.stages.checkpoint import Checkpoint
from headrace.stages.decode.batch import Row
from headrace.stages.decode.model import ModelOptions, load_model

ROOT = Path(__file__).parents[1]
TEXTS = {
    "Prose": ["docs/operations.md", "docs/engine.md", "docs/reasoning.md"],
    "Code": ["bench/chaos.py", "parsers/phases.py", "stages/decode/scheduling/scheduler.py"],
    "JSON": ["docs/asyncapi.json", "docs/schemas/request.json", "docs/schemas/result.json"],
}
CHUNK = 512
SCORED = slice(CHUNK // 2, CHUNK - 1)


def reference_logprobs(name, chunks):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).requires_grad_(False)
    return {
        kind: torch.stack([model(torch.tensor([tokens])).logits[0, SCORED].log_softmax(-1) for tokens in each])
        for kind, each in chunks.items()
    }


def headrace_scores(name, quantization, chunks, reference):
    options = ModelOptions(device="cpu", max_model_len=CHUNK, quantization=quantization)
    model = load_model(Checkpoint.open(name, weights=True), options)
    pages = range(CHUNK // model.page_size)
    for kind, each in chunks.items():
        rows = [Row(tokens[: SCORED.stop], 0, pages, SCORED.stop - SCORED.start) for tokens in each]
        found = torch.stack([model.logits(model.forward([row])).log_softmax(-1) for row in rows])
        wanted = reference[kind]
        divergence = (wanted.exp() * (wanted - found)).sum(-1).mean()
        yield float(divergence), float((found.argmax(-1) == wanted.argmax(-1)).float().mean())


def llama_cpp_scores(program, gguf, chunks, reference):
    for kind, each in chunks.items():
        with tempfile.NamedTemporaryFile() as base:
            write_llama_cpp_base(base, each, reference[kind].numpy())
            command = [program, "-m", gguf, "-c", str(CHUNK), "--kl-divergence-base", base.name, "--kl-divergence"]
            said = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        yield float(re.search(r"Mean +KLD: +(\S+)", said)[1]), float(re.search(r"Same top p: +(\S+)", said)[1]) / 100


def write_llama_cpp_base(file, chunks, logprobs):
    """llama.cpp holds each position's logprobs as 16-bit steps, from 16 below the largest."""
    width = logprobs.shape[-1]
    file.write(b"_logits_" + struct.pack("<3i", CHUNK, width, len(chunks)) + np.array(chunks, "<i4").tobytes())
    for row in logprobs.reshape(-1, width):
        lowest = max(row.min(), row.max() - 16)
        step = (row.max() - lowest) / 65535
        steps = np.rint((row - lowest).clip(0) / step).astype("<u2")
        file.write(struct.pack("<2f", step, lowest) + steps.tobytes() + bytes(width % 2 * 2))
    file.flush()


def table_row(label, scores):
    divergences, agreements = zip(*scores, strict=True)
    gc.collect()  # The next model needs this one's memory.
    return label, *(f"{each:.5f}" for each in (*divergences, np.mean(divergences))), f"{np.mean(agreements):.1%}"


def table_rows(args, chunks, reference):
    for quantization in (None, "int8", "int4"):
        yield table_row(quantization or "As stored", headrace_scores(args.model, quantization, chunks, reference))
    for gguf in args.gguf:
        yield table_row(Path(gguf).name, headrace_scores(gguf, None, chunks, reference))
        if args.llama_perplexity:
            scores = llama_cpp_scores(args.llama_perplexity, gguf, chunks, reference)
            yield table_row(f"{Path(gguf).name} in llama.cpp", scores)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a 16-bit checkpoint; its float32 form must fit in memory")
    parser.add_argument("--gguf", action="append", default=[], metavar="FILE", help="made from that checkpoint")
    parser.add_argument("--llama-perplexity", metavar="PATH", help="llama.cpp's program, to score the files too")
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    chunks = {
        kind: [tokenizer((ROOT / file).read_text())["input_ids"][:CHUNK] for file in files]
        for kind, files in TEXTS.items()
    }
    reference = reference_logprobs(args.model, chunks)
    gc.collect()
    print_table(["Weights", *TEXTS, "Mean KL", "Same top token"], table_rows(args, chunks, reference))


if __name__ == "__main__":
    main()
