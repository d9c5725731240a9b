"""Draws valid calls of an op."""
