"""Keeping an agent on its task: the drift rule, pins, plans and the context budget."""
