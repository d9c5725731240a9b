"""Compares a compiled op with the oracle."""
