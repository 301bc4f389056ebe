"""Choosing devices, copying to them, and reporting their failures."""
