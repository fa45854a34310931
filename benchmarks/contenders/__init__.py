"""One module for each implementation. Each runs in a process of its own: see `__main__`."""
