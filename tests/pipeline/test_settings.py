import pytest

from headrace.pipeline.config.settings import Settings, flag, resolve
from headrace.schemas.errors import SetupError
from support import ROOT


def test_a_flag_wins_over_its_variable():
    settings = resolve(Settings, {"model": "a", "port": None}, {"HEADRACE_MODEL": "b", "HEADRACE_PORT": "81"})
    assert (settings.model, settings.port) == ("a", 81)


@pytest.mark.parametrize(("text", "seconds"), [("90", 90), ("1.5h", 5400), ("3d", 259200), ("250ms", 0.25)])
def test_durations(text, seconds):
    assert resolve(Settings, {"lease": text}, {}).lease == seconds


@pytest.mark.parametrize(("text", "size"), [("4096", 4096), ("2GiB", 2**31), ("2g", 2**31), ("5 MB", 5_000_000)])
def test_sizes(text, size):
    assert resolve(Settings, {"storage_size": text}, {}).storage_size == size


@pytest.mark.parametrize(("name", "text"), [("lease", "soon"), ("lease", "0"), ("port", "70000"), ("device", "tpu")])
def test_a_wrong_value_names_its_flag(name, text):
    with pytest.raises(SetupError, match=f"^{flag(name)} has a wrong value"):
        resolve(Settings, {name: text}, {})


def test_a_wrong_value_from_the_environment_names_its_variable():
    with pytest.raises(SetupError, match=r"^HEADRACE_PORT has a wrong value"):
        resolve(Settings, {}, {"HEADRACE_PORT": "10.0.0.1:8000"})


@pytest.mark.parametrize("link", ["tcp://10.0.0.1:8000", "udp://[fd00::1]:53"])
def test_the_variables_that_kubernetes_sets_for_a_service_are_ignored(link):
    ports = dict.fromkeys(("HEADRACE_PORT", "HEADRACE_NATS_PORT", "HEADRACE_METRICS_PORT"), link)
    settings = resolve(Settings, {}, ports | {"HEADRACE_SERVICE_PORT": "8000", "HEADRACE_NATS_URL": link})
    assert settings.model_fields_set == {"nats_url"}


@pytest.mark.parametrize(
    ("flags", "environment", "named"),
    [
        ({"api_key": ("",)}, {}, "--api-key"),
        ({"api_key": ("good", " ")}, {}, "--api-key"),
        ({}, {"HEADRACE_API_KEY": ","}, "HEADRACE_API_KEY"),
        ({"nats_url": ""}, {}, "--nats-url"),
        ({"data_dir": ""}, {}, "--data-dir"),
    ],
)
def test_an_empty_value_is_not_taken_for_none(flags, environment, named):
    with pytest.raises(SetupError, match=f"^{named} has an empty value"):
        resolve(Settings, flags, environment)


def test_a_child_process_gets_the_same_settings(monkeypatch):
    monkeypatch.setenv("HEADRACE_DATA_PARALLEL_RANK", "3")
    flags = {"api_key": ("a,b",), "reasoning_parser_plugin": ("p.py", "q r.py"), "drafts": False, "lease": "1.5s"}
    settings = resolve(Settings, flags | {"nats_url": "nats://u:p@h:1", "chat_template": "t.jinja"}, {})
    assert resolve(Settings, {}, settings.as_environment()) == settings
    assert "u:p" not in repr(settings)


def test_the_default_timeout_stays_below_the_retention():
    assert [Settings().timeout_limit_s(retention) for retention in (86400, 10**6, 600)] == [43200, 43200, 300]


def test_every_flag_is_documented():
    page = (ROOT / "docs" / "configuration.md").read_text()
    assert [name for name in Settings.model_fields if f"`{flag(name)}`" not in page] == []
