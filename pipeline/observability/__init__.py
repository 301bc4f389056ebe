"""Metrics, logs, traces and the health port."""
