"""Clean-ups that serve every kind of body."""
