"""Time one model step, logits included, for the batches that the engine makes. Prints a Markdown table.

python bench/step.py [--model NAME] [--quantization int8|int4] [--no-kernels] [--threads N]
"""

import argparse
import itertools
import statistics
import time

import psutil

from headrace.stages.checkpoint import Checkpoint
from headrace.stages.decode.batch import Row, SavedState, StateUse
from headrace.stages.decode.model import ModelOptions, load_model

# Name, sequences, new tokens each, of which need logits, context before them, of which shared by all.
CASES = [
    ("1 stream, context 100", 1, 1, 1, 100, 0),
    ("1 stream, context 800", 1, 1, 1, 800, 0),
    ("1 stream, context 8,000", 1, 1, 1, 8000, 0),
    ("1 stream, 4 tokens verified, context 450", 1, 4, 4, 450, 0),
    ("1 stream, 8 tokens verified, context 450", 1, 8, 8, 450, 0),
    ("16 streams, context 100", 16, 1, 1, 100, 0),
    ("16 streams, context 450", 16, 1, 1, 450, 0),
    ("16 streams, context 450, 352 of it shared", 16, 1, 1, 450, 352),
    ("64 streams, context 100", 64, 1, 1, 100, 0),
    ("prefill of 256 tokens", 1, 256, 1, 0, 0),
    ("prefill of 256 tokens, context 800", 1, 256, 1, 800, 0),
    ("prefill of 256 tokens, context 8,000", 1, 256, 1, 7936, 0),
]


def make_rows(model, sequences, new, outputs, context, shared):
    unused = itertools.count()
    common = list(itertools.islice(unused, shared // model.page_size))
    own_count = -(-(context + new) // model.page_size) - len(common)
    tables = [common + list(itertools.islice(unused, own_count)) for _ in range(sequences)]
    tokens = list(range(100, 100 + new))
    return [row_of(model, tokens, context, table, outputs, slot) for slot, table in enumerate(tables)]


def row_of(model, tokens, start, table, outputs, slot):
    """A recurrent state is read and written as in the engine, where a decoding row replays its last token."""
    kept = start + len(tokens) - outputs
    slot, window_pages = slot % max(1, model.hybrid.state_slots), max(1, model.hybrid.window_pages)
    state = StateUse(SavedState(slot, start - 1) if start else None, [SavedState(slot, kept)])
    return Row(tokens, start, table, outputs, [page % window_pages for page in table], state)


def touch_pages(model, page_count):
    """Unwritten pages all map to the system's one page of zeros, which would flatter attention."""
    for first in range(0, page_count, 16):
        model.forward([row_of(model, [100], 0, [page], 0, page) for page in range(first, first + 16)])


def median_ms(model, rows, seconds):
    times = []
    deadline = time.perf_counter() + seconds
    while len(times) < 3 or time.perf_counter() < deadline:
        start = time.perf_counter()
        model.logits(model.forward(rows))
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1000


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quantization")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--kernels", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--seconds", type=float, default=1.0, help="for each case")
    args = parser.parse_args()

    start = time.perf_counter()
    options = ModelOptions(
        device="cpu", max_model_len=8192, threads=args.threads, kernels=args.kernels, quantization=args.quantization
    )
    model = load_model(Checkpoint.open(args.model, weights=True), options)
    resident_mb = psutil.Process().memory_info().rss / 1e6
    print(f"Loaded in {time.perf_counter() - start:.1f} s, {resident_mb:.0f} MB resident.\n")

    batches = {name: make_rows(model, *shape) for name, *shape in CASES}
    touch_pages(model, 1 + max(rows[-1].pages[-1] for rows in batches.values()))
    print("| Step | ms | tokens/s |\n|---|---|---|")
    for name, rows in batches.items():
        ms = median_ms(model, rows, args.seconds)
        print(f"| {name} | {ms:.1f} | {sum(len(row.tokens) for row in rows) / ms * 1000:.0f} |", flush=True)


if __name__ == "__main__":
    main()
