"""The architectures whose layers differ from each other, or have experts. Each module reads one family's files."""
