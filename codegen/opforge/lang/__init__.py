"""Bodies and formulas to typed IR; the built-ins; an interpreter."""
