"""`headrace extract`: documents in, a table out."""
