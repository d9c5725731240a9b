"""Derivatives: from formulas, or from the body."""
