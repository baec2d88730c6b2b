"""nlm inside models that already exist."""
