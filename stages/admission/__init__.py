"""Admission: a validated request becomes a job."""
