"""`opforge explain`: the remarks that the passes recorded, and the IR after each."""
