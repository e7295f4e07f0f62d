"""From trees to results, by four pure functions.

    tree --read--> Call --fold--> Ledger --merge--> Ledger --settle--> results

`calls` reads, `folding` folds, `ledger` merges and `results` settles. `rules` choose each key's
reducer, `names` refuses keys that clash, and `partial` is a ledger on its way to another worker.
"""
