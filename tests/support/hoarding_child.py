"""A forkserver whose jobs hold memory, run as on a system that ignores the kernel's limit."""

import time

from headrace.stages.isolation import forkserver


def hoard(job):
    held = b"x" * (job["mebibytes"] * 2**20)
    time.sleep(job["hold_s"])
    return len(held)


if __name__ == "__main__":
    forkserver.KERNEL_LIMITS_MEMORY = False
    forkserver.serve(lambda _: hoard)
