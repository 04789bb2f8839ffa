"""Where a symbol is used, and renaming it.

The index knows every place where a name occurs (`sources`), and a language server says which of them mean
the symbol (`uses`). `symbol` and `rename` are the two tools built on that.
"""
