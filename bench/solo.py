"""One stream, on Headrace without drafts and on llama.cpp by turns, request by request.

A lone stream runs at the speed of memory, which on a shared machine changes from minute to minute. Turns give both
servers the same minutes.
"""

import argparse
from statistics import median

import servers
from driver import measure, over_http, print_table
from workloads import make_workload


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True, help="a checkpoint, or a GGUF file, which llama.cpp then gets too")
    parser.add_argument("--llama-server", required=True, metavar="PATH")
    parser.add_argument("--gguf", metavar="FILE", help="the model for llama.cpp, if --model is a checkpoint")
    parser.add_argument("--turns", type=int, default=7)
    args = parser.parse_args()
    with (
        servers.headrace("--no-drafts", model=args.model) as ours,
        servers.llama_cpp(args.llama_server, args.gguf or args.model) as peer,
    ):
        workloads = (make_workload("solo", seed, count=1) for seed in range(args.turns))
        pairs = [
            [measure(over_http(server.url, args.model), each).rate for server in (ours, peer)] for each in workloads
        ]
    ratios = [first / second for first, second in pairs]
    rates = (f"{median(each):.3g}" for each in zip(*pairs, strict=True))
    print_table(
        ["Headrace, tokens/s", "llama.cpp, tokens/s", "Median ratio", "Lowest", "Highest"],
        [(*rates, *(f"{summary(ratios):.2f}" for summary in (median, min, max)))],
    )


if __name__ == "__main__":
    main()
