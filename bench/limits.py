"""The most that this machine's cores can read from memory and multiply, with the kernels' own instructions."""

import ctypes
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from driver import print_table

from headrace.stages.decode.model import cpu
from headrace.stages.decode.model.cpu.host import reserve, usable_cores
from headrace.stages.decode.model.cpu.instructions import usable_sets

_BYTES_PER_CORE = 2**30
_ROUNDS = 20_000_000
_TRIES = 5


def compile_loops(instructions):
    flags = [*instructions.flags, *(f"-D{macro}" for macro in instructions.macros), f"-I{cpu.__path__[0]}/csrc"]
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_suffix(".c"), f"{folder}/limits.so"
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", *flags, source, "-o", library], check=True)
        return ctypes.CDLL(library)


def best_rate(loop, memories, *arguments):
    """In billions a second, on all cores at once."""
    loop.restype, loop.argtypes = ctypes.c_int64, [ctypes.c_void_p, *[ctypes.c_int64] * len(arguments)]
    rates = []
    with ThreadPoolExecutor(len(memories)) as cores:
        for _ in range(_TRIES):
            started = time.perf_counter()
            done = sum(cores.map(lambda memory: loop(memory.data_ptr(), *arguments), memories))
            rates.append(done / (time.perf_counter() - started) / 1e9)
    return max(rates)


def main():
    instructions = usable_sets(torch.cpu.get_capabilities())[0]
    loops = compile_loops(instructions)
    memories = [reserve(_BYTES_PER_CORE // 4, torch.float32).fill_(1) for _ in range(usable_cores())]
    rates = {"Reading, GB/s": max(best_rate(loops.read_memory, memories, _BYTES_PER_CORE, n) for n in (1, 2, 4, 8))}
    for kind in ("float32", "bfloat16", "int8"):
        if loop := getattr(loops, f"multiply_{kind}", None):
            rates[f"{kind}, billion products/s"] = best_rate(loop, memories, _ROUNDS)
    print_table(["Instructions", *rates], [(instructions.name, *(f"{rate:.0f}" for rate in rates.values()))])


if __name__ == "__main__":
    main()
