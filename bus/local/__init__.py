"""The broker that Fiamme runs by itself when no URL is set."""
