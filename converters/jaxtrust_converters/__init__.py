"""Converters from other frameworks and file formats, registered through entry points."""
