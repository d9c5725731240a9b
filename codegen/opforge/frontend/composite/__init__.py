"""Code on whole tensors, which is translated statement by statement."""
