"""Checks the CUDA backend against plain transformers, then times it. Only `served` needs Headrace installed.

    python bench/gpu_check.py [CHECK ...] [--rehearse]

Each check has a process of its own, so it starts with an empty GPU and a fault in it spares the others.
"""

import argparse
import logging
import multiprocessing
import os
import sys
from contextlib import suppress
from importlib.util import find_spec

if "--rehearse" in sys.argv:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import, and transformers imports Triton.

import _paths  # noqa: F401
import torch
import transformers
from gpu import correctness, families, served, speed
from gpu.rig import Finding, Rig

# By name: the check, its shapes, and how many GPUs it needs.
CORRECTNESS = {
    "logits": (correctness.against_transformers, ("0.6B", "8B"), 1),
    "families": (families.against_transformers, ("tiny",), 1),
    "ranks": (correctness.two_tensor_ranks, ("0.6B",), 2),
    "served": (served.whole_pipeline, ("0.6B",), 1),
}
SPEED = {
    "one": (speed.one_stream, ("8B",), 1),
    "busy": (speed.long_reasoning, ("0.6B",), 1),
    "many": (speed.many_streams, ("0.6B", "8B"), 1),
}
CHECKS = CORRECTNESS | SPEED


def run_check(check, rig, shape, line):
    logging.basicConfig(level=logging.WARNING, format="%(levelname)s %(name)s: %(message)s")
    logging.getLogger("headrace.stages.decode.model").setLevel(logging.DEBUG)  # Says where a self-check failed.
    for finding in check(rig, shape):
        line.send(finding)
    os._exit(0)  # An orderly exit would have NCCL wait for a rank that is gone.


def findings_of(check, rig, shape):
    """Ends with None if the check broke."""
    # A forked process cannot use CUDA, but is spared the imports.
    processes = multiprocessing.get_context(rig.size("spawn", "fork"))
    ours, theirs = processes.Pipe(duplex=False)
    process = processes.Process(target=run_check, args=(check, rig, shape, theirs))
    process.start()
    theirs.close()
    with ours, suppress(EOFError):
        while True:
            yield ours.recv()
    process.join()
    if process.exitcode:
        yield None


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("checks", nargs="*", metavar="CHECK", help=f"of {', '.join(CHECKS)}; by default all")
    parser.add_argument("--rehearse", action="store_true", help="try this script itself, on the CPU with toy sizes")
    args = parser.parse_args()
    if unknown := set(args.checks) - set(CHECKS):
        parser.error(f"there is no check {min(unknown)!r}")
    rig, gpus = Rig(args.rehearse), 0 if args.rehearse else torch.cuda.device_count()
    if rig.rehearsal:
        print("A rehearsal on the CPU, with toy sizes. Its speeds mean nothing, and are not judged.")
    elif not gpus:
        parser.exit(2, f"torch {torch.__version__} sees no GPU. `--rehearse` tries this script on the CPU.\n")
    else:
        print(f"{gpus} × {torch.cuda.get_device_name(0)}")
    print(f"torch {torch.__version__}, transformers {transformers.__version__}")

    failed = False
    print("\n| Check | Found | Target | Verdict |\n|---|---|---|---|", flush=True)
    for name, (check, shapes, needed) in CHECKS.items():
        if args.checks and name not in args.checks:
            continue
        if not rig.rehearsal and needed > gpus:
            print(f"| {name} | | | skipped: it needs {needed} GPUs |", flush=True)
            continue
        if name == "served" and not find_spec("nats"):
            print(f"| {name} | | | skipped: it needs `make setup` |", flush=True)
            continue
        for shape in rig.size(shapes, shapes[:1]):
            for finding in findings_of(check, rig, shape):
                if finding is None:
                    finding, verdict = Finding(f"{shape}: {name}", "an error, above", "", False), "BROKEN"
                elif rig.rehearsal and name in SPEED:
                    verdict = "not judged"
                else:
                    verdict = "met" if finding.met else "MISSED"
                failed |= verdict.isupper()
                print(f"| {finding.what} | {finding.figure} | {finding.target} | {verdict} |", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
