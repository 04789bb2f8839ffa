"""The library for reading, editing and parsing source files. It needs no host.

`files` decides which paths a caller may use and decodes them, `editor` applies edits as transactions, and
`languages` parses. The tools built on these, the symbol index and the checks are in `features.code`.
"""
