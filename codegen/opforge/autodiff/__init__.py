"""Derivatives as IR, from the formulas of derivatives.yaml."""
