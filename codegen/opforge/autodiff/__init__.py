"""Derivatives as IR: from the formulas of derivatives.yaml, or else from the body."""
