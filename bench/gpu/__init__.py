"""`python -m nlm.bench.gpu`: tests, tile search and benchmarks in one visit to a GPU."""
