"""What `Metrics` and `reduce_towers` are made of.

`rules` and `keys` say what is known of a key, which outlives intervals. `book` turns each call into
one entry on a `tape`: `layouts` packs its plain numbers, `entries` and `batches` take its other
leaves, and `waiting` those that are still on a device. `fold` turns entries into the partials of a
`ledger`. `partial` sends a ledger, `pooling` joins those of all ranks, and `saving` saves one.

A change is worked out first, and then made by statements with no call and no loop among them.
CPython runs a signal handler, and switches threads, only at a call or at the end of a loop's turn.
So such statements are one step, and `|=` and `+=` stand in them where a method might be expected.
"""
