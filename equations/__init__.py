"""Brian2 models with their constants, as TOML files."""
