"""Admission: a validated request becomes a job."""

from .admission import Admission

__all__ = ["Admission"]
