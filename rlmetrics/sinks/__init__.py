"""Sinks: callables that take a row and a step, one file for each format."""
