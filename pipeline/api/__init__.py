"""Wire formats, one folder each. They do no I/O, so the gateway and batch files share them."""
