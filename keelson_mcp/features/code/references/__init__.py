"""Where a symbol is used, and renaming it.

The index knows every place where a name occurs (`sources`), and a language server says what each means
(`meanings`). `uses` sorts them, with Python's overrides from `inheritance` and what only a `text_search`
finds. `symbol` and `rename` are the two tools built on that.
"""
