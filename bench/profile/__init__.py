"""Where an op's time goes, on a device or on paper."""
