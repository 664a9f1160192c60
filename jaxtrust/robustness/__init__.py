"""Robustness against many attacks at once, scored as MultiRobustBench does."""
