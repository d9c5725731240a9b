"""What a call and its derivatives should give."""
