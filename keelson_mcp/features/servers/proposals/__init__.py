"""What `add` and `import` propose for a server's entry, so that it works in a sandbox. Nothing is started."""
