"""A request's life in the broker: its state, its log, and the events that subscribers read."""
