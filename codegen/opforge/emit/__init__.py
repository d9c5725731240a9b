"""Plans to files, through the templates."""
