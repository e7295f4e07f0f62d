"""Reducers: how the values under one key become one result."""
