"""Real language servers, confined and started on use.

`installed` chooses the program for a file, `pool` starts and stops it, and `session` keeps it in step with
the disk. `lsp` and `tsserver` put the questions of `server` in their two protocols, over a `connection`.
"""
