"""Headrace, llama.cpp and vLLM in turn, on the same requests, each through its OpenAI-compatible server."""

import argparse
import sys
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import servers
from chart import bar_chart
from driver import Score, measure, over_http, print_table
from workloads import MODEL, NAMES, make_workload

HEADRACE = {"Headrace": [], "Headrace --no-drafts": ["--no-drafts"]}
NO_PEERS = """No peer was given, so Headrace runs alone. To compare, build or install them, and name either or both:

    make bench PEERS="--llama-server PATH --gguf FILE --vllm PATH"

docs/performance.md says how to get each at its best for your CPU.
"""
_ACCURATE = 0.9
_IDLE_S = 3


@dataclass
class Showing:
    scores: dict[str, Score]
    footprint: tuple[str, ...]


def try_server(start, model, workloads):
    with start() as server:
        scores = {name: measure(over_http(server.url, model), workload) for name, workload in workloads.items()}
        if server.process is None:
            return Showing(scores, ("", "", ""))
        time.sleep(1)
        before = server.cpu_s()
        time.sleep(_IDLE_S)
        idle = (server.cpu_s() - before) / _IDLE_S
        return Showing(scores, (f"{server.ready_s:.0f}", f"{server.memory_bytes() / 1e9:.2f}", f"{idle:.1%}"))


def peers_of(args):
    peers = {name: partial(servers.elsewhere, url) for name, url in args.url}
    if args.llama_server:
        peers["llama.cpp"] = partial(servers.llama_cpp, args.llama_server, args.gguf or args.model)
        for flags in args.llama_also:
            peers[f"llama.cpp {flags}"] = partial(peers["llama.cpp"], *flags.split())
    if args.vllm:
        flags = ["--enforce-eager"] * args.vllm_eager
        peers[f"vLLM {args.vllm_dtype}"] = partial(servers.vllm, args.vllm, args.model, args.vllm_dtype, *flags)
    return peers


def rate_row(server, showings):
    cells = []
    for name, score in showings[server].scores.items():
        rivals = [showing.scores[name] for peer, showing in showings.items() if peer not in HEADRACE]
        # A peer that misses more fields than Headrace, and more than a tenth, is no comparison.
        bar = min(_ACCURATE, score.fields_right or 0)
        best = max((rival.rate for rival in rivals if (rival.fields_right or 0) >= bar), default=None)
        cells.append(f"{score.rate:.3g}" + (f" ({score.rate / best:.2f}×)" if best and server in HEADRACE else ""))
    return server, *cells


def report(showings, names):
    print_table(
        ["Server", *(f"`{name}`, {unit_of(name)}" for name in names)], (rate_row(s, showings) for s in showings)
    )
    waits = {server: [f"{s.first_token_ms:.0f}" for s in each.scores.values()] for server, each in showings.items()}
    print_table(["Median first token, ms", *(f"`{name}`" for name in names)], ((k, *v) for k, v in waits.items()))
    header = ["Server", "Valid", "Fields right", "Ready, s", "Memory, GB", "CPU when idle"]
    print_table(header, ((server, *accuracy(each.scores), *each.footprint) for server, each in showings.items()))


def accuracy(scores):
    marked = [score for score in scores.values() if score.fields_right is not None]
    return (
        ", ".join(f"{score.valid_share:.0%}" for score in marked),
        ", ".join(f"{score.fields_right:.2f}" for score in marked),
    )


def unit_of(name):
    return "valid/s" if name.startswith("extract") else "prompt tokens/s" if name == "document" else "tokens/s"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a checkpoint, or a GGUF file, which llama.cpp then gets too")
    parser.add_argument("--short", action="store_true", help="a third of the requests, for billions of weights")
    parser.add_argument("--workloads", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--no-drafts", action="store_true", help="run Headrace without drafts only")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--llama-server", metavar="PATH", help="llama.cpp's server, built for this CPU")
    parser.add_argument("--llama-also", action="append", default=[], metavar="FLAGS", help="another run of it")
    parser.add_argument("--gguf", metavar="FILE", help="the model for it, if --model is a checkpoint")
    parser.add_argument("--vllm", metavar="PATH", help="the `vllm` command of a CPU build")
    parser.add_argument("--vllm-dtype", default="bfloat16", help="try float32 on a CPU without bfloat16 instructions")
    parser.add_argument("--vllm-eager", action="store_true", help="skip its compiler")
    parser.add_argument("--url", nargs=2, action="append", default=[], metavar=("NAME", "URL"), help="a running peer")
    parser.add_argument("--chart", type=Path, metavar="FILE.svg")
    args = parser.parse_args()
    if args.llama_server and not (args.gguf or args.model.endswith(".gguf")):
        parser.error("--llama-server needs a GGUF file, as --model or --gguf")
    if missing := [path for path in (args.llama_server, args.gguf, args.vllm) if path and not Path(path).is_file()]:
        parser.error(f"there is no file {missing[0]}")
    peers = peers_of(args)
    if not peers:
        print(NO_PEERS, file=sys.stderr)

    workloads = {name: make_workload(name, args.seed, short=args.short) for name in args.workloads}
    showings = {}
    chosen = {name: flags for name, flags in HEADRACE.items() if flags or not args.no_drafts}
    ours = {name: partial(servers.headrace, *flags, model=args.model) for name, flags in chosen.items()}
    for server, start in (ours | peers).items():
        print(f"Measuring {server}", file=sys.stderr)
        showings[server] = try_server(start, args.model, workloads)
        # A run on a large model takes half an hour, and a later server may fail.
        print(*(f"  {name}: {score.rate:.3g}" for name, score in showings[server].scores.items()), file=sys.stderr)
    report(showings, args.workloads)
    if args.chart:
        panels = {
            f"{name}, {unit_of(name)}": {server: each.scores[name].rate for server, each in showings.items()}
            for name in args.workloads
        }
        args.chart.write_text(bar_chart(panels, highlighted=HEADRACE))


if __name__ == "__main__":
    main()
