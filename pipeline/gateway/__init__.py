"""The OpenAI-compatible HTTP gateway: a stage that is only a client of the others. It starts in `worker`.

`call`, `errors` and `replies` need the base install alone, as batch files use them too.
"""
