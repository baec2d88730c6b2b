"""The `nlm` command."""
