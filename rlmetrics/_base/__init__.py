"""Helpers that the whole package stands on: arrays, checks, moment arithmetic, states, files."""
