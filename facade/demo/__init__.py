"""`fiamme demo`: duplicates, two crashes and a loop, with real processes."""
