"""The settings, and reading them from fiamme.toml."""
