"""The work behind the commands, where it is shared or too long for one command's module."""
