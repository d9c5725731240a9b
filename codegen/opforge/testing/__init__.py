"""The checks behind `opforge test`. Only here is Python from a YAML file executed."""
