"""`opforge bench`: times ops beside their references, at the author's sizes."""
