"""Turns a JSON Schema into a grammar, by way of `document`, `nodes`, `cases`, `shapes` and `writer`, in that order.

A keyword that a step cannot express is added to `unenforced`, and is checked on the finished text instead.
"""
