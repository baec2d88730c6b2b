"""The public ops that mix features or steps."""
