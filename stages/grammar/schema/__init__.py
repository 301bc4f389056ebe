"""JSON Schema: validated, reduced to the shapes that it admits, and written as a grammar."""
