"""`fiamme demo`: duplicates, crashes, an approval and a loop, with real processes."""
