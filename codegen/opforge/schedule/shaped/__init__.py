"""Plans a shaped kernel. `plan.py` runs the passes, which each have a file."""
