"""Fiamme's tables, as functions of a transaction. Each module has its SQL beside it."""
