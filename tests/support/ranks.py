"""Hooks for the stages of the topology's tests. They run inside the stage's process."""

from functools import partial

from support.broker import wait_until
from support.faults import instant_model


def check_the_record_often():
    from headrace.pipeline.workers import runner as stage

    stage._RECORD_CHECK_INTERVAL_S = 0.1


def model_held_back(until):
    """A `load_model` that takes as long as the file `until` is absent."""
    return partial(_load_once_there, until)


def _load_once_there(file, startup):
    wait_until(file.exists, "leave to load the model")
    return instant_model(startup)
