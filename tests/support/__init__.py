"""What tests share: projects, cases, random programs and oracles."""
