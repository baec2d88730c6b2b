"""Device facts, tile choice, launching, interpreter repairs and offline compilation."""
