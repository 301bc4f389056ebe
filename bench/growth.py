"""How the cost grows at ten times the prompt's length and ten times the streams, through the gateway."""

import argparse
import random

import servers
from driver import measure, over_http, print_table
from transformers import AutoTokenizer
from workloads import MODEL, Workload, essay, make_workload

_TOKENS = 32
_BATCHED = ("chat", "extract")


def by_prompt_length(server, seed):
    chance, tokenizer = random.Random(seed), AutoTokenizer.from_pretrained(MODEL)
    for notes in (33, 380):
        cases = [essay(chance, tokens=_TOKENS, notes=notes) for _ in range(3)]
        length = len(tokenizer.apply_chat_template(cases[0].body["messages"])["input_ids"])
        score = measure(over_http(server.url), Workload(1, essay(chance, tokens=2), cases))
        later_ms = (1000 * _TOKENS / score.tokens_per_s - score.first_token_ms) / (_TOKENS - 1)
        yield str(length), f"{score.first_token_ms:.0f}", f"{score.first_token_ms / length:.2f}", f"{later_ms:.1f}"


def by_streams(server, seed):
    for streams in (16, 160):
        workloads = [make_workload(name, f"{seed} {streams}", streams=streams, count=streams) for name in _BATCHED]
        yield str(streams), *(f"{measure(over_http(server.url), each).rate:.3g}" for each in workloads)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with servers.headrace("--max-num-seqs=160") as server:
        header = ["Prompt tokens", "First token, ms", "For each prompt token", "Each later token, ms"]
        print_table(header, by_prompt_length(server, args.seed))
        print_table(["Streams", "`chat`, tokens/s", "`extract`, valid/s"], by_streams(server, args.seed))


if __name__ == "__main__":
    main()
