"""The decode worker: claims requests, runs them on the engine's thread, and stores their tokens."""
