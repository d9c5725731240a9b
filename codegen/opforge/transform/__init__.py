"""Programs that make further, private ops from an op."""
