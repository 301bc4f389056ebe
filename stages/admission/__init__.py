"""Admission: a validated request becomes a job."""

from .admission import Admission
from .template import ChatTemplate, rendered_probes

__all__ = ["Admission", "ChatTemplate", "rendered_probes"]
