"""YAML and schemas to frozen declarations that carry source spans."""
