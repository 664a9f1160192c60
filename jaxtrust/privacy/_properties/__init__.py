"""Property inference: what a model gives away about the make-up of its training set."""
