"""What is derived about whole ops, through all that they call."""
