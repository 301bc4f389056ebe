"""Each stage's loop: take work from the broker, do it, hand it on."""
