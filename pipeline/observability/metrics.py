"""The stages' Prometheus metrics. No label holds a tenant or an id, so their number is bounded."""

from contextlib import suppress
from functools import partial

from prometheus_client import REGISTRY, CollectorRegistry, Counter, Gauge, Histogram, disable_created_metrics
from prometheus_client.registry import Collector

_FAST = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)
_SLOW = (*_FAST, 30, 60, 300, 1800, 7200, 43200)

QUEUE_WAIT = Histogram("headrace_queue_wait_seconds", "Time in a stage's queue.", ["stage"], buckets=_SLOW)
FIRST_TOKEN = Histogram("headrace_time_to_first_token_seconds", "From receipt to the first token.", buckets=_SLOW)
BETWEEN_TOKENS = Histogram("headrace_inter_token_latency_seconds", "Between stored tokens of a request.", buckets=_FAST)
COMPILE_TIME = Histogram("headrace_grammar_compile_seconds", "Time to get a grammar, cached or not.", buckets=_FAST)
GRAMMAR_CACHE_HITS = Counter("headrace_grammar_cache_hits", "Constraints answered without compiling.")
GRAMMAR_CACHE_MISSES = Counter("headrace_grammar_cache_misses", "Constraints that had to be compiled.")
PROMPT_TOKENS = Counter("headrace_prompt_tokens", "Prompt tokens of the requests that decode started.")
CACHED_TOKENS = Counter("headrace_prefix_cache_hit_tokens", "Prompt tokens that came from the prefix cache.")
GENERATED_TOKENS = Counter("headrace_generation_tokens", "Tokens generated and stored.")
KV_USE = Gauge("headrace_kv_cache_usage_ratio", "The share of KV pages in use.")
HELD = Gauge("headrace_requests_held", "Requests in this worker's hands.", ["stage"])
TAKEOVERS = Counter("headrace_takeovers", "Requests resumed from another owner.", ["cause"])
ENDINGS = Counter("headrace_endings", "Results stored, by finish reason or error code.", ["code"])
DROPPED = Counter("headrace_dropped_messages", "Stored messages with an illegal tenant or id, or a used id.", ["kind"])
SET_ASIDE = Counter("headrace_set_aside_messages", "Stored messages that could not be parsed.", ["stream"])
EVICTED = Counter("headrace_evicted_requests", "Requests that lost something stored, to make room.", ["what"])
HTTP_CALLS = Counter("headrace_http_calls", "Completion calls, by the status that they ended with.", ["status"])

OF_THE_DEPLOYMENT = CollectorRegistry()
"""Only the gateway that is being scraped exports these. Another gateway's would be as old as its own last scrape."""
_gauge = partial(Gauge, registry=OF_THE_DEPLOYMENT)
QUEUE_DEPTH = _gauge("headrace_stage_requests", "Requests that wait for a stage, or that it is running.", ["stage"])
STORAGE_USE = _gauge("headrace_storage_usage_ratio", "The share of a stream's size limit in use.", ["stream"])
WORKERS = _gauge("headrace_workers", "Live workers.", ["stage"])
ALARMS = _gauge("headrace_alarm", "1 while the deployment has this alarm.", ["name", "blocking"])

# A metric without labels has a series from the start, so each of these is exported only by its own stage.
_ONLY_IN: dict[str, tuple[Collector, ...]] = {
    "compile": (COMPILE_TIME, GRAMMAR_CACHE_HITS, GRAMMAR_CACHE_MISSES),
    "decode": (FIRST_TOKEN, BETWEEN_TOKENS, PROMPT_TOKENS, CACHED_TOKENS, GENERATED_TOKENS, KV_USE),
}
# These counters start at zero, because `increase` cannot see the first step of a series that was absent.
_FROM_ZERO = {"decode": (TAKEOVERS, ("death", "handover")), "admission": (DROPPED, ("request", "cancel", "reused_id"))}


def dropped_counts() -> dict[str, int]:
    samples = (each for family in DROPPED.collect() for each in family.samples if each.name.endswith("_total"))
    return {each.labels["kind"]: int(each.value) for each in samples if each.value}


def export_for(stage: str) -> None:
    """Export only this stage's metrics. Another stage's would stay at zero and distort averages over workers."""
    disable_created_metrics()  # type: ignore[no-untyped-call]
    for owner, metrics in _ONLY_IN.items():
        for metric in metrics:
            with suppress(KeyError):
                REGISTRY.unregister(metric)
            if owner == stage:
                REGISTRY.register(metric)
    if stage in _FROM_ZERO:
        counter, values = _FROM_ZERO[stage]
        for value in values:
            counter.labels(value)
