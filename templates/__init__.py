"""The templates of generated files, and the runtime that is copied beside them."""
