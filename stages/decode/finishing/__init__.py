"""Ends a JSON answer validly when `max_tokens` nears, and leaves loops."""
