"""Admission: a validated request becomes a job."""

from .admission import Admission
from .template import rendered_probes

__all__ = ["Admission", "rendered_probes"]
