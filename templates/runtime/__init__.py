"""Builds and loads the package's compiled code. This needs torch, never opforge."""
