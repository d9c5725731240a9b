"""Puts what the stages decided about an op into words, for `opforge explain`."""
