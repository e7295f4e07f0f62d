"""What `Metrics` and `reduce_towers` are made of.

The plain path: `outline` keeps keys from clashing, `leaf` turns one leaf into a partial, and
`table` holds and merges a partial for each key. The fast path: `tape` and `readers` collect plain
numbers, and `fold` turns them into the same partials. `interval` joins the two. `partial`,
`pooling` and `saving` take tables across workers, ranks and restarts.
"""
