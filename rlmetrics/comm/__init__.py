"""Communicators: one file for each back end, and the collective that all of rlmetrics uses."""
