"""Thin modules over `nlm.functional`."""
