"""Code on single numbers, which is partially evaluated into single assignments."""
