"""What the adapters share. It is internal, and imports no framework."""
