"""IR to plan: what the host computes, and how branches and loops run."""
