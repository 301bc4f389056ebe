"""How much the default storage holds, and the forecast of when it fills."""

import math

import pytest

from headrace.pipeline.broker.forecast import REFUSALS_BEGIN_AT, Forecast
from headrace.pipeline.broker.shares import limits_for
from headrace.pipeline.config.settings import Settings
from support.streams import finish, header_of, streams_on


async def test_the_default_size_holds_three_days_of_results_at_1000_tokens_a_second(broker_url):
    tokens, settings = 200, Settings()
    async with streams_on(broker_url) as streams:
        await finish(streams, header_of("i" * 32, tenant="default"), "word " * tokens)
        each = (await streams.use())["results"].bytes
    assert settings.results_retention == 3 * 86_400
    results = settings.results_retention * 1000 / tokens
    assert results * each < REFUSALS_BEGIN_AT * limits_for(settings.storage_size)["results"]


@pytest.mark.parametrize(
    ("sizes", "max_age_s", "seconds"),
    [
        ([100, 200], math.inf, 600),
        ([100, 200], 500, None),
        ([200, 100], math.inf, None),
        ([900, 850], math.inf, 0),
        ([0, *[500] * 7], math.inf, None),
    ],
    ids=["growing", "aging out first", "shrinking", "refusing", "level for ten minutes"],
)
def test_the_forecast(sizes, max_age_s, seconds):
    forecast = Forecast()
    assert [forecast.update(100 * at, used, 1000, max_age_s) for at, used in enumerate(sizes)][-1] == seconds
