"""Every setting of `up`, `stage` and `init`. Each field is a flag and an environment variable."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, SecretStr, ValidationError

from ...schemas.errors import SetupError
from ...schemas.subjects import Subjects
from ..broker.auth import DEFAULT_URL, Auth
from ..broker.layout import Storage, WhenFull
from .units import Bytes, Seconds

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
Port = Annotated[int, Field(ge=0, le=65535)]
Positive = Annotated[int, Field(ge=1)]
# Kubernetes sets HEADRACE_PORT to this for a Service named headrace, and HEADRACE_NATS_PORT for headrace-nats.
_SERVICE_LINK = re.compile(r"(tcp|udp|sctp)://.+:[0-9]+")


def _flag(default: Any, help: str) -> Any:
    return Field(default, description=help)


class BrokerSettings(BaseModel):
    """The settings for reaching the broker, which clients need too."""

    model_config = ConfigDict(frozen=True, extra="forbid", validate_default=True, hide_input_in_errors=True)

    nats_url: SecretStr | None = _flag(None, f"The broker, or several joined by commas. Default: {DEFAULT_URL}.")
    prefix: str = _flag("llm", "The first token of this deployment's subjects.")
    nats_creds: Path | None = _flag(None, "A NATS credentials file.")
    nats_nkey: Path | None = _flag(None, "A file that holds an nkey seed.")
    nats_tls_ca: Path | None = _flag(None, "The certificate authority to trust for the broker.")
    nats_tls_cert: Path | None = _flag(None, "A client certificate for the broker.")
    nats_tls_key: Path | None = _flag(None, "The key of that certificate.")
    nats_inbox_prefix: str = _flag("_INBOX", "Where replies come, for a user who may not subscribe to _INBOX.")

    @property
    def auth(self) -> Auth:
        return Auth(
            url=self.nats_url.get_secret_value() if self.nats_url else DEFAULT_URL,
            credentials=self.nats_creds,
            nkey=self.nats_nkey,
            tls_ca=self.nats_tls_ca,
            tls_cert=self.nats_tls_cert,
            tls_key=self.nats_tls_key,
            inbox_prefix=self.nats_inbox_prefix,
        )

    @property
    def subjects(self) -> Subjects:
        return Subjects(self.prefix)


class Settings(BrokerSettings):
    model: str = _flag(DEFAULT_MODEL, "A name on the Hugging Face hub, a folder, FILE.gguf, or REPO:Q4_K_M.")
    tokenizer: str | None = _flag(None, "A hub name or a folder to take the tokenizer from. Default: --model.")
    served_model_name: str | None = _flag(None, "What requests and results call the model. Default: --model.")
    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")] = _flag("auto", "auto, cpu, cuda or cuda:N.")
    dtype: Literal["auto", "float32", "float16", "bfloat16"] = _flag("auto", "The type of the weights.")
    quantization: Literal["int8", "int4"] | None = _flag(None, "Quantize a 16-bit checkpoint on loading.")
    compute_dtype: Literal["auto", "float32"] = _flag("auto", "auto: the fastest arithmetic. float32: the most exact.")
    chat_template: Path | None = _flag(None, "A Jinja file to use in place of the model's template.")
    max_model_len: Annotated[int, Field(ge=2)] | None = _flag(None, "Prompt plus answer. Default: the model's limit.")
    max_num_seqs: Positive = _flag(64, "How many requests one decode worker runs at once.")
    kv_cache_size: Bytes | None = _flag(None, "The KV pool of one decode worker. Default: a share of free memory.")
    gpu_memory_utilization: Annotated[float, Field(gt=0, le=1)] | None = _flag(
        None, "The share of a GPU that decode fills (0.9); on the CPU, the KV pools' share of free memory (0.25)."
    )
    threads: Positive | None = _flag(None, "CPU threads of one decode worker. Default: its share of the cores.")
    kernels: bool = _flag(True, "Use Headrace's own kernels, and not torch's operators alone.")
    prefix_caching: bool = _flag(True, "Reuse the KV pages of a prompt's beginning.")
    prefix_routing: bool = _flag(True, "Prefer the decode worker that has a prompt's beginning cached.")
    share_prefix_cache: bool = _flag(False, "Let tenants reuse, and so detect, each other's cached prompts.")
    drafts: bool = _flag(True, "Propose draft tokens from the text so far, and verify them in one step.")
    jump_forward: bool = _flag(True, "Feed text that the grammar forces in one step.")

    reasoning_parser: str = _flag("auto", "The reasoning format: auto, none or a name.")
    reasoning_parser_plugin: tuple[str, ...] = _flag((), "A file or module that registers a format. Repeatable.")
    tool_call_parser: str = _flag("auto", "The tool-call format: auto, none or a name.")
    tool_parser_plugin: tuple[str, ...] = _flag((), "A file or module that registers a tool-call format. Repeatable.")

    data_parallel_size: int = _flag(1, "How many ranks the deployment has.")
    data_parallel_rank: int | None = _flag(None, "The rank whose pinned requests this decode worker takes.")
    tensor_parallel_size: int = _flag(1, "How many devices share one model.")
    engine_start_index: int = _flag(0, "The first rank that this stage fronts.")
    engine_count: int | None = _flag(None, "How many ranks this stage fronts. Default: the rest.")

    host: str = _flag("127.0.0.1", "Where HTTP listens.")
    port: Port = _flag(8000, "The gateway's port. 0 picks a free one.")
    api_key: tuple[SecretStr, ...] = _flag((), "A key that the gateway accepts: KEY, or TENANT:KEY. Repeatable.")
    serve_prefix: tuple[str, ...] = _flag((), "A deployment that the gateway serves, chosen by `model`. Repeatable.")
    stage_wait: Seconds = _flag("5m", "How long an accepted HTTP call waits while decode or detokenize has no worker.")
    cors_origin: tuple[str, ...] = _flag((), "An origin whose pages may call the gateway. Repeatable.")
    console: bool = _flag(True, "Serve the console at /, and the routes that it uses.")
    allowed_host: tuple[str, ...] = _flag((), "A host name under which the console works with no key. Repeatable.")

    nats_port: Port = _flag(4222, "The private broker's port, without --nats-url. 0 picks a free one.")
    data_dir: Path | None = _flag(None, "Where the private broker keeps its streams. Default: a temporary folder.")
    nats_wait: Seconds = _flag("10s", "How long to wait for the broker at start.")
    nats_service_prefix: Annotated[str, Field(pattern=r"^[$\w-]+(\.[$\w-]+)*$")] = _flag(
        "$SRV", "Where a stage answers NATS's service discovery."
    )
    events_retention: Seconds = _flag("24h", "How long events are kept, and an id stays used.")
    results_retention: Seconds = _flag("72h", "How long results are kept.")
    storage_size: Bytes = _flag("8GiB", "The size limit of all streams together.")
    when_full: WhenFull = _flag("drop-events", "drop-events: the oldest ended requests' events make room. Or refuse.")
    replicas: Annotated[int, Field(ge=1, le=5)] = _flag(1, "Copies of each stream in a broker cluster.")
    max_timeout: Seconds | None = _flag(None, "The default and longest timeout_s. Default: 12h, or half the retention.")
    max_queued: Positive = _flag(250_000, "How many requests one tenant may have waiting.")
    lease: Seconds = _flag("6s", "How long a silent worker keeps its requests.")
    step_timeout: Seconds = _flag("60s", "How long an engine may make no progress before its worker exits.")

    log_level: Literal["debug", "info", "warning", "error"] = _flag("info", "The least severe message to log.")
    log_format: Literal["text", "json"] = _flag("text", "One line a message, either way.")
    metrics_port: Port | None = _flag(None, "A stage's own Prometheus metrics and /health. `up` counts on from it.")

    @property
    def model_name(self) -> str:
        return self.served_model_name or self.model

    def for_gateway(self) -> Self:
        """A gateway that is given only --serve-prefix belongs to the first of those, and not to the default prefix."""
        if self.serve_prefix and "prefix" not in self.model_fields_set:
            return self.model_copy(update={"prefix": self.serve_prefix[0]})
        return self

    @property
    def storage(self) -> Storage:
        return Storage(self.storage_size, self.events_retention, self.results_retention, self.replicas)

    def http_url(self, port: int) -> str:
        return f"http://[{self.host}]:{port}" if ":" in self.host else f"http://{self.host}:{port}"

    def timeout_limit_s(self, retention_s: float) -> float:
        """The default and longest `timeout_s`. A request must end before its first event expires."""
        if self.max_timeout is not None and self.max_timeout >= retention_s:
            raise SetupError(f"--max-timeout ({self.max_timeout:g}s) must be below the retention ({retention_s:g}s)")
        return self.max_timeout or min(12 * 3600, retention_s / 2)

    def as_environment(self) -> dict[str, str]:
        """The settings as a child process's environment, where secrets are safer than on a command line."""

        def text(value: Any) -> str:
            if isinstance(value, tuple):
                return "".join(f"{text(item)}\n" for item in value)
            if isinstance(value, float):
                return f"{value:f}"
            return value.get_secret_value() if isinstance(value, SecretStr) else str(value)

        inherited = {
            name: value for name, value in os.environ.items() if name not in map(variable, type(self).model_fields)
        }
        given = {name: getattr(self, name) for name in self.model_fields_set}
        return inherited | {variable(name): text(value) for name, value in given.items() if value is not None}


S = TypeVar("S", bound=BrokerSettings)


def flag(field: str) -> str:
    return "--" + field.replace("_", "-")


def variable(field: str) -> str:
    return f"HEADRACE_{field.upper()}"


def resolve(kind: type[S], flags: Mapping[str, Any], environment: Mapping[str, str] = os.environ) -> S:
    """Flags win over the environment. In a variable, a list's items are separated by commas or newlines."""
    given: dict[str, Any] = {}
    written_as: dict[str, str] = {}
    for name, field in kind.model_fields.items():
        if flags.get(name) not in (None, ()):
            given[name], written_as[name] = flags[name], flag(name)
        elif (text := environment.get(variable(name))) and not _is_service_link(name, text):
            items = text.splitlines() if "\n" in text else text.split(",")
            given[name] = tuple(filter(None, map(str.strip, items))) if field.default == () else text
            written_as[name] = variable(name)
        if name in given and _is_blank(given[name]):
            # Otherwise `--api-key "$UNSET"` would turn authentication off.
            raise SetupError(f"{written_as[name]} has an empty value")
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        problem = error.errors()[0]
        reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        raise SetupError(f"{written_as[str(problem['loc'][0])]} has a wrong value: {reason}") from None


def _is_service_link(field: str, text: str) -> bool:
    return field.endswith("port") and _SERVICE_LINK.fullmatch(text) is not None


def _is_blank(value: Any) -> bool:
    if isinstance(value, tuple):
        return not value or any(map(_is_blank, value))
    return isinstance(value, str) and not value.strip()
