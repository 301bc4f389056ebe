from hypothesis import given
from hypothesis import strategies as st

from headrace.pipeline.broker.timers import next_check_ms


@given(st.floats(0, 43200), st.floats(1.7e9, 1.8e9))
def test_a_timer_fires_just_after_its_deadline_in_few_checks(timeout_s, now):
    deadline, checks = now + timeout_s, 0
    while now < deadline:
        now, checks = next_check_ms(deadline, now) / 1000, checks + 1
        assert checks <= 8
    assert now - deadline <= 0.25


def test_timers_share_few_subjects():
    assert len({next_check_ms(1.7e9 + tenths / 10, 1.7e9) for tenths in range(0, 432_000, 3)}) < 100
