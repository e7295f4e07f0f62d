"""From trees to results, in four steps.

    tree --read--> Call --fold--> Ledger --merge--> Ledger --settle--> results

| Step   | Module    | With the help of                                      |
|--------|-----------|-------------------------------------------------------|
| read   | `reading` | `walking`, `calls`, and `remote` for device arrays    |
| fold   | `folding` | `columns` and `batches`                               |
| merge  | `ledger`  | `partial`, a ledger on its way to another worker      |
| settle | `results` |                                                       |

`rules` and `patterns` choose each key's reducer, `nested_rules` notices those that miss their keys,
and `names` refuses keys that clash.

Each module called `fast_*` is an accelerator, which changes no result and leaves to the plain
path what it cannot do. One more, `_stateful.fast_tables`, lives with the backlog that it fills.
"""
