"""From what a kernel means to stages that are safe to run."""
