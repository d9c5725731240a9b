"""Lowers the Python in the YAML files to typed IR."""
