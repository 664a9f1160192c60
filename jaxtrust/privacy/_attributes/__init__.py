"""Attribute inference: what a model gives away about a hidden column of a known record."""
