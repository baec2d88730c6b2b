"""Plain formulas that tests and benchmarks compare with. They share no code with the ops."""
