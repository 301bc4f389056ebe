"""What is said where the machine has a GPU that torch cannot use."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from headrace.schemas.errors import SetupError
from headrace.stages.decode.device import driver
from headrace.stages.decode.device import placement as devices
from headrace.stages.decode.model.cuda.backend import has_usable_gpu, require_gpus

TOO_OLD = "torch is built for CUDA 13.0, and the driver supports only 12.8; update the driver"


def install_driver(monkeypatch, status=0, version=12080):
    library = SimpleNamespace(
        cuInit=lambda _: status, cuDriverGetVersion=lambda place: setattr(place._obj, "value", version)
    )
    monkeypatch.setattr(driver.ctypes, "CDLL", lambda _: library)


@pytest.fixture
def old_driver(monkeypatch):
    install_driver(monkeypatch)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)


@pytest.mark.parametrize(
    ("torch_cuda", "status", "reason"),
    [
        ("13.0", 0, TOO_OLD),
        (None, 0, "this build of torch has no CUDA"),
        ("12.9", 803, "the driver fails to start, with CUDA error 803"),
        ("12.9", 0, "torch fails to start CUDA"),
    ],
)
def test_the_obstacle_is_named(monkeypatch, torch_cuda, status, reason):
    install_driver(monkeypatch, status)
    assert reason in driver.gpu_obstacle(torch_cuda)


@pytest.mark.parametrize("status", [34, 100], ids=["stub", "no-device"])
def test_a_driver_without_a_gpu_is_no_obstacle(monkeypatch, status):
    install_driver(monkeypatch, status)
    assert driver.gpu_obstacle("13.0") is None


def test_nothing_is_said_without_a_driver(monkeypatch, caplog):
    monkeypatch.setattr(driver.ctypes, "CDLL", mock.Mock(side_effect=OSError))
    driver.warn_of_unused_gpu(None)
    assert not caplog.records


@pytest.mark.usefixtures("old_driver")
def test_the_automatic_choice_warns(caplog):
    assert not has_usable_gpu()
    assert TOO_OLD in caplog.text


@pytest.mark.usefixtures("old_driver")
def test_a_named_gpu_is_refused_with_the_reason():
    with pytest.raises(SetupError, match=f"cuda:0 cannot be used: {TOO_OLD}"):
        require_gpus(0, 1)


@pytest.mark.usefixtures("old_driver")
def test_data_ranks_that_fall_back_to_the_cpu_warn(monkeypatch, caplog):
    monkeypatch.setattr(devices.subprocess, "run", lambda *_, **__: SimpleNamespace(returncode=0, stdout="13.0 0\n"))
    assert [rank["device"] for rank in devices.share_machine("auto", 2, 1, None)] == ["cpu", "cpu"]
    assert TOO_OLD in caplog.text
