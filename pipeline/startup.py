"""Checks the settings. Every serving command calls `start_up` before it opens a socket or loads weights.

The gateway comes through here too and has no tokenizer installed, so `stages` is imported only to read the model.
"""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from ..parsers.output_format import OutputFormat, check_parser_names, resolve_output_format
from ..schemas.errors import SetupError
from ..schemas.status import Deployment, Weights
from .config.plugins import load_plugins
from .config.settings import Settings
from .topology import Topology

if TYPE_CHECKING:
    from ..stages.checkpoint import Checkpoint


@dataclass(frozen=True)
class Startup:
    """Checked settings. The model's files are read on first use, so that cheaper faults are reported first."""

    settings: Settings
    topology: Topology

    @cached_property
    def checkpoint(self) -> "Checkpoint":
        return self._open(weights=False)

    def checkpoint_with_weights(self) -> "Checkpoint":
        if self.checkpoint.gguf_files and self.checkpoint.weight_files:
            return self.checkpoint  # Parsing a GGUF file's vocabulary again would take a second.
        return self._open(weights=True)

    def _open(self, *, weights: bool) -> "Checkpoint":
        from ..stages.checkpoint import Checkpoint

        given = self.settings
        return Checkpoint.open(
            given.model, weights=weights, chat_template=given.chat_template, tokenizer=given.tokenizer
        )

    @cached_property
    def output_format(self) -> OutputFormat:
        return resolve_output_format(
            self.checkpoint.vocabulary,
            "\n".join(self.checkpoint.chat_templates.values()) or None,
            reasoning_parser=self.settings.reasoning_parser,
            tool_call_parser=self.settings.tool_call_parser,
        )

    @cached_property
    def max_model_len(self) -> int:
        asked, limit = self.settings.max_model_len, self.checkpoint.context_length
        if asked and limit and asked > limit:
            raise SetupError(f"--max-model-len {asked} is above the model's limit of {limit}")
        if length := asked or limit:
            return length
        raise SetupError("the model states no context length; give --max-model-len")

    @cached_property
    def deployment(self) -> Deployment:
        return Deployment(
            model=self.settings.model_name,
            tokenizer=self.checkpoint.vocabulary.fingerprint,
            reasoning_parser=self.output_format.reasoning_name,
            tool_call_parser=self.output_format.tool_name,
            format=self.output_format.fingerprint,
            data_parallel_size=self.topology.data_parallel_size,
            tensor_parallel_size=self.topology.tensor_parallel_size,
        )

    def describe_weights(self) -> Weights:
        """This downloads nothing, so the revision and the format are unset unless the weights are on this machine."""
        from ..stages.checkpoint.revision import identify_weights

        settings = self.settings
        # The weights may have been downloaded since the checkpoint was opened.
        identity = identify_weights(self.checkpoint if self.checkpoint.weight_files else self._open(weights=False))
        return Weights(
            **(identity._asdict() if identity else {}),
            quantization=settings.quantization or "none",
            dtype=settings.dtype,
            compute_dtype=settings.compute_dtype,
        )

    @cached_property
    def fingerprint(self) -> str:
        """A hash of what gives a job's tokens their meaning. Stored work items carry it, so it must stay stable."""
        parts = f"{self.deployment.model} {self.deployment.tokenizer} {self.deployment.format}"
        return hashlib.sha256(parts.encode()).hexdigest()[:16]


def start_up(settings: Settings) -> Startup:
    """Load plugins, then resolve the parsers' names, then check the topology. Raises `SetupError`."""
    load_plugins([*settings.reasoning_parser_plugin, *settings.tool_parser_plugin])
    check_parser_names(settings.reasoning_parser, settings.tool_call_parser)
    _ = settings.subjects
    settings.timeout_limit_s(settings.events_retention)
    topology = Topology(
        data_parallel_size=settings.data_parallel_size,
        tensor_parallel_size=settings.tensor_parallel_size,
        engine_start_index=settings.engine_start_index,
        engine_count=settings.engine_count,
        rank=settings.data_parallel_rank,
    )
    return Startup(settings, topology)
