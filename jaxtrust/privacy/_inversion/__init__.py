"""Model inversion: the input that a model takes as typical of each class."""
