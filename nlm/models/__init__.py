"""Language models built on the layers."""
