"""opforge: PyTorch extensions from two YAML files.

The `opforge` command is the public interface. Every module of this package is private.
"""
