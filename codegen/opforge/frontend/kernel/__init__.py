"""What a `kernel` body has besides: declarations, grids, accesses and reductions."""
