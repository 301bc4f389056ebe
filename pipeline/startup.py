"""Checks the settings. Every serving command calls `start_up` before it opens a socket or loads weights.

The gateway comes through here too and has no tokenizer installed, so `stages` is imported only to read the model.
"""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import TYPE_CHECKING

from ..parsers.fingerprint import format_fingerprint
from ..parsers.formats import REASONING_FORMATS
from ..parsers.output_format import OutputFormat, check_parser_names, resolve_output_format
from ..parsers.tool_formats import TOOL_FORMATS
from ..schemas.errors import SetupError
from ..schemas.status import Deployment, Weights
from ..schemas.subjects import Subjects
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
        from ..stages.admission import rendered_probes

        return resolve_output_format(
            self.checkpoint.vocabulary,
            rendered=rendered_probes(self.checkpoint),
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
        return _fingerprint(self.deployment)

    def as_release_1_recorded(self, recorded: Deployment) -> Deployment:
        """This deployment, with the record's end tokens and with its formats where `auto` chooses them.

        Release 1 rendered no probes, so on the same flags and files it may have chosen otherwise.
        """
        declared, ours = self.checkpoint.declared_vocabulary.fingerprint, self.deployment
        reasoning = recorded if self.settings.reasoning_parser == "auto" else ours
        tools = recorded if self.settings.tool_call_parser == "auto" else ours
        tokenizer = declared if recorded.tokenizer == declared else ours.tokenizer
        return self._variant(tokenizer, reasoning.reasoning_parser, tools.tool_call_parser)

    @cached_property
    def readable_fingerprints(self) -> frozenset[str]:
        """Of the jobs that this stage reads rightly: its own, and those that release 1 admitted knowing less.

        Release 1 may have had fewer end tokens, no tool format, or another name for the same reasoning markers.
        """
        ours, format = self.deployment, self.output_format.reasoning
        same_markers = [name for name, each in REASONING_FORMATS.items() if format and each.markers == format.markers]
        variants = product(
            {ours.tokenizer, self.checkpoint.declared_vocabulary.fingerprint},
            {ours.reasoning_parser, *same_markers},
            {ours.tool_call_parser, "none"},
        )
        return frozenset(_fingerprint(self._variant(*each)) for each in variants)

    def fingerprint_beside(self, recorded: Deployment, *, has_tools: bool) -> str:
        """A new job's fingerprint. It is the record's where release 1's workers would serve the job rightly."""
        ours, theirs = self.deployment, _fingerprint(recorded)
        same_tools = not has_tools or recorded.tool_call_parser == ours.tool_call_parser
        fits = same_tools and recorded.tokenizer == ours.tokenizer and theirs in self.readable_fingerprints
        return theirs if fits else self.fingerprint

    def _variant(self, tokenizer: str, reasoning: str, tools: str) -> Deployment:
        format = format_fingerprint(tokenizer, REASONING_FORMATS.get(reasoning), TOOL_FORMATS.get(tools))
        changes = {"tokenizer": tokenizer, "reasoning_parser": reasoning, "tool_call_parser": tools, "format": format}
        return self.deployment.model_copy(update=changes)


def _fingerprint(deployment: Deployment) -> str:
    return hashlib.sha256(f"{deployment.model} {deployment.tokenizer} {deployment.format}".encode()).hexdigest()[:16]


def start_up(settings: Settings) -> Startup:
    """Load plugins, then resolve the parsers' names, then check the topology. Raises `SetupError`."""
    load_plugins([*settings.reasoning_parser_plugin, *settings.tool_parser_plugin])
    check_parser_names(settings.reasoning_parser, settings.tool_call_parser)
    _ = settings.subjects, list(map(Subjects, settings.serve_prefix))
    settings.timeout_limit_s(settings.events_retention)
    topology = Topology(
        data_parallel_size=settings.data_parallel_size,
        tensor_parallel_size=settings.tensor_parallel_size,
        engine_start_index=settings.engine_start_index,
        engine_count=settings.engine_count,
        rank=settings.data_parallel_rank,
    )
    return Startup(settings, topology)
