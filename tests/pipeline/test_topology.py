"""The topology's rules and the record's, with no broker."""

import re
import socket

import pytest

from headrace.pipeline.config.deployment import contradiction
from headrace.pipeline.config.settings import Settings
from headrace.pipeline.startup import start_up
from headrace.pipeline.topology import MAX_SIZE, Topology
from headrace.schemas.errors import SetupError
from headrace.schemas.status import Deployment
from support import ROOT

FOUR = {"data_parallel_size": 4}
RECORD = Deployment(
    model="a/model",
    tokenizer="aaaa",
    reasoning_parser="qwen3",
    tool_call_parser="hermes",
    format="ffff",
    data_parallel_size=2,
    tensor_parallel_size=1,
)


@pytest.mark.parametrize(
    ("shape", "said"),
    [
        ({"data_parallel_size": 0}, "--data-parallel-size must be from 1 to 65536, not 0"),
        ({"data_parallel_size": -1}, "--data-parallel-size must be"),
        ({"data_parallel_size": 65_537}, "not 65537"),
        ({"tensor_parallel_size": 0}, "--tensor-parallel-size must be"),
        (FOUR | {"engine_count": 0}, "--engine-count must be at least 1"),
        (FOUR | {"engine_start_index": 4}, "--engine-start-index 4 is outside --data-parallel-size 4"),
        (FOUR | {"engine_start_index": -1}, "--engine-start-index -1 is outside"),
        (FOUR | {"engine_start_index": 3, "engine_count": 2}, "ranks 3 to 4 .* outside --data-parallel-size 4"),
        (FOUR | {"engine_count": 10**30}, "outside --data-parallel-size 4"),
        (FOUR | {"data_parallel_rank": 4}, "--data-parallel-rank 4 is outside --data-parallel-size 4"),
        (FOUR | {"data_parallel_rank": -1}, "--data-parallel-rank -1 is outside"),
        (FOUR | {"engine_start_index": 2, "data_parallel_rank": 1}, "--data-parallel-rank 1 is outside ranks 2 to 3"),
    ],
)
def test_an_impossible_shape_is_refused_before_any_socket(shape, said, monkeypatch):
    monkeypatch.setattr(socket, "socket", lambda *_, **__: pytest.fail("a socket was opened"))
    with pytest.raises(SetupError, match=said):
        start_up(Settings(**shape))
    with pytest.raises(SetupError, match=said):
        Topology(**{name.replace("data_parallel_rank", "rank"): value for name, value in shape.items()})


@pytest.mark.parametrize("size", [2.0, "2", True, None])
def test_a_size_is_a_whole_number(size):
    with pytest.raises(SetupError, match="data_parallel_size must be a whole number"):
        Topology(data_parallel_size=size)


def test_world_size_is_the_declared_size_whatever_a_stage_fronts():
    topology = Topology(data_parallel_size=4, tensor_parallel_size=2, engine_start_index=2, engine_count=1, rank=2)
    assert (topology.world_size(), topology.world_size(include_dp=False)) == (8, 2)
    assert (list(topology.ranks), topology.effective_data_parallel_size) == ([2], 1)


def test_a_stage_fronts_the_rest_by_default():
    assert list(Topology(data_parallel_size=4, engine_start_index=1).ranks) == [1, 2, 3]
    assert len(Topology(data_parallel_size=MAX_SIZE, rank=MAX_SIZE - 1).ranks) == 65_536


def test_only_start_up_reads_the_shape_from_the_settings():
    reads = re.compile(r"settings\.((data|tensor)_parallel_|engine_(start|count))")
    assert [file.name for file in (ROOT / "pipeline").rglob("*.py") if reads.search(file.read_text())] == ["startup.py"]


@pytest.mark.parametrize("name", sorted(set(Deployment.model_fields) - {"v", "weights"}))
def test_a_contradiction_gives_both_values_and_the_way_out(name):
    recorded = getattr(RECORD, name)
    said = contradiction(RECORD.encode(), RECORD.model_copy(update={name: recorded * 2}))
    assert f"is {recorded * 2} here but {recorded} in" in said
    assert "headrace init" in said


def test_a_record_may_have_more_fields_but_not_a_newer_format():
    assert contradiction(RECORD.encode().replace(b"{", b'{"later":1,'), RECORD) is None
    assert "upgrade" in contradiction(b'{"v": 2, "models": []}', RECORD)
    assert "cannot be read" in contradiction(b"{}", RECORD)
