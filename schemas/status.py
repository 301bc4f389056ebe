"""The deployment's record, and the answers on the control subjects."""

from .base import Record, Value
from .errors import Failure

PROMPT_HEADER = "Headrace-Prompt"


class Weights(Value):
    """What decides a decode worker's logits. A field is absent until someone who knows it has recorded it."""

    revision: str | None = None
    """A hash that is the same for the same weights anywhere."""
    format: str | None = None
    """How they are stored, as in `GGUF Q4_K+Q6_K` or `safetensors BF16`."""
    quantization: str | None = None
    """`none`, `int8` or `int4`."""
    dtype: str | None = None
    compute_dtype: str | None = None


class Deployment(Record):
    """What every stage must agree on. Decode fills in the weights, and only `headrace init` replaces anything."""

    model: str
    tokenizer: str
    reasoning_parser: str
    tool_call_parser: str
    format: str
    data_parallel_size: int
    tensor_parallel_size: int
    weights: Weights | None = None


class DecodeLoad(Value):
    running: int = 0
    waiting: int = 0
    kv_pages_used: int = 0
    kv_pages_total: int = 0
    tokens_per_s: float = 0.0
    room: int | None = None
    """How many more requests the worker would take now."""
    first_token_ms: float | None = None
    """The median time to the first token, of the requests that got theirs in the last few seconds."""


class CachedPrefixes(Record):
    """A decode worker tells admission what it has computed, and its load at that moment."""

    worker: str
    hashes: tuple[int, ...]
    requests: int
    room: int


class Alarm(Value):
    name: str
    message: str
    blocking: bool
    """Whether it keeps a new request from being served: on a worker by that worker, and otherwise at all."""


class WorkerStatus(Record):
    worker: str
    stage: str
    pid: int
    host: str
    requests: int = 0
    """How many requests the worker holds now."""
    handled: int | None = None
    """How many it has finished with since it started."""
    rank: int | None = None
    data_parallel_size: int | None = None
    """A decode worker's own effective size: 1 for an independent engine. Never the deployment's size."""
    engine_start_index: int = 0
    engine_count: int = 1
    load: DecodeLoad | None = None
    leaving: bool | None = None
    version: str | None = None
    """Headrace's. Release 1 gives none."""
    template: tuple[str, ...] | None = None
    """What an admission worker's probes found in its chat template, as lines for a person."""
    alarms: tuple[Alarm, ...] | None = None
    dropped: dict[str, int] | None = None
    """What it has dropped since it started: `request` and `cancel` for an illegal tenant or id, and `reused_id`."""


class TopologyStatus(Value):
    data_parallel_size: int
    tensor_parallel_size: int
    world_size: int


class StreamUse(Value):
    bytes: int
    max_bytes: int
    fills_in_s: float | None = None
    """When refusals begin, at the last ten minutes' growth. Absent if the stream is not growing towards that."""


class Status(Record):
    model: str
    max_model_len: int
    reasoning_parser: str
    tool_call_parser: str
    topology: TopologyStatus
    workers: tuple[WorkerStatus, ...]
    queues: dict[str, int]
    """By stage: the requests that wait for the stage, or that its workers hold."""
    storage: dict[str, StreamUse]
    healthy: bool | None = None
    """Whether a new request would be served. Absent if a stage of release 1 answered."""
    alarms: tuple[Alarm, ...] = ()
    weights: Weights | None = None
    """The weights in the deployment's record."""


class CheckAnswer(Value):
    ok: bool
    prompt_tokens: int | None = None
    backend: str | None = None
    checked_at_end: tuple[str, ...] | None = None
    error: Failure | None = None
    prompt: str | None = None
    """The text that the model would be given, if the question had the header `Headrace-Prompt`."""
