"""What `Metrics` and `reduce_towers` are made of.

`outline` keeps keys from clashing, `leaf` turns one leaf into a partial, `tape` is the fast path
for plain numbers, `table` holds and merges a partial for each key, and `interval` joins them.
`pooling` and `saving` take tables across ranks and restarts.
"""
