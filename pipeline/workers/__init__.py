"""Each stage's worker, which takes work from the broker, runs the stage on it, and hands it on."""
