"""Measuring how far a message is from the session's intent."""

from .meter import Embedder, Meter

__all__ = ["Embedder", "Meter"]
