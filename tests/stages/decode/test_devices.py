"""How `up` shares a machine among its data ranks."""

import pytest

from headrace.pipeline.config.settings import Settings
from headrace.pipeline.startup import start_up
from headrace.pipeline.supervisor.cluster import _processes
from headrace.schemas.errors import SetupError
from headrace.stages.decode.device import placement as devices


def decode_ranks(monkeypatch, gpus, **settings):
    monkeypatch.setattr(devices, "count_gpus", lambda: gpus)
    plan = _processes(start_up(Settings(data_parallel_size=2, **settings)), gateway=False)
    return [changes for stage, changes in plan if stage == "decode"]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, ["cuda:0", "cuda:1"]),
        ({"device": "cuda:2"}, ["cuda:2", "cuda:3"]),
        ({"tensor_parallel_size": 2}, ["cuda:0", "cuda:2"]),
        ({"device": "cpu"}, ["cpu", "cpu"]),
    ],
)
def test_each_rank_gets_gpus_of_its_own(monkeypatch, settings, expected):
    assert [rank["device"] for rank in decode_ranks(monkeypatch, 4, **settings)] == expected


@pytest.mark.parametrize(("gpus", "settings"), [(1, {}), (0, {"device": "cuda"}), (3, {"tensor_parallel_size": 2})])
def test_too_few_gpus_are_refused(monkeypatch, gpus, settings):
    with pytest.raises(SetupError, match=f"but torch sees {gpus}"):
        decode_ranks(monkeypatch, gpus, **settings)


def test_without_gpus_the_ranks_share_the_memory(monkeypatch):
    ranks = decode_ranks(monkeypatch, 0, gpu_memory_utilization=0.5)
    assert [(rank["device"], rank["gpu_memory_utilization"]) for rank in ranks] == [("cpu", 0.25)] * 2
