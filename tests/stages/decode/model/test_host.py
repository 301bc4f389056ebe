"""How much of the machine a worker takes, inside a container's limits and outside one."""

from types import SimpleNamespace

import pytest
import torch

from headrace.stages.decode.model.cpu import host

GIB = 2**30


@pytest.fixture
def cgroup(tmp_path, monkeypatch):
    """An empty cgroup folder, on a machine with 8 cores, of which the process may use 6, and 16 GiB available."""
    monkeypatch.setattr(host, "_CGROUP", tmp_path)
    monkeypatch.setattr(host.psutil, "cpu_count", lambda logical: 8)
    monkeypatch.setattr(host.os, "sched_getaffinity", lambda _: set(range(6)), raising=False)
    monkeypatch.setattr(host.psutil, "virtual_memory", lambda: SimpleNamespace(available=16 * GIB))
    return tmp_path


@pytest.mark.parametrize(
    ("quota", "cores"), [(None, 6), ("max 100000", 6), ("250000 100000", 3), ("1000 100000", 1), ("900000 100000", 6)]
)
def test_the_cores_are_the_least_of_the_affinity_mask_and_the_quota(cgroup, quota, cores):
    if quota:
        (cgroup / "cpu.max").write_text(f"{quota}\n")
    assert host.usable_cores() == cores


@pytest.mark.parametrize(("limit", "available_gib"), [(None, 16), ("max", 16), (4 * GIB, 3), (64 * GIB, 16)])
def test_the_memory_is_within_the_limit_and_counts_cached_files_as_free(cgroup, limit, available_gib):
    if limit:
        (cgroup / "memory.max").write_text(f"{limit}\n")
        (cgroup / "memory.stat").write_text(f"anon {GIB}\nfile {2 * GIB}\n")
    assert host.available_bytes() == available_gib * GIB


def test_an_arena_gives_aligned_zeros_that_do_not_overlap_even_when_it_runs_out(monkeypatch):
    monkeypatch.setattr(host, "_ARENA_BYTES", 4096)
    arena, sizes = host.Arena(), [1, 65, 3900, 64, 10_000, 7]
    taken = [arena.take(size) for size in sizes]
    for number, piece in enumerate(taken, 1):
        assert (piece.data_ptr() % 64, bool(piece.any())) == (0, False)
        piece.fill_(number)
    assert [piece.tolist() for piece in taken] == [[number] * size for number, size in enumerate(sizes, 1)]


def test_more_memory_than_the_system_has_addresses_for_is_a_memory_error():
    with pytest.raises(MemoryError):
        host.reserve(2**60, torch.float32)
