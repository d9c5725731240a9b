"""Composite bodies and tensor-level formulas, from Python's syntax to a typed IR."""
