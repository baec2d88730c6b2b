"""`python -m nlm.bench.gpu`: the commands and the tests, in one visit to a GPU."""
