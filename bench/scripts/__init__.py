"""Scripts for those who work on nlm. Like `bench/gpu`, they run from a checkout."""
