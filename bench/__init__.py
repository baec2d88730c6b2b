"""Benchmarks: cases, contenders, a timer and reports."""
