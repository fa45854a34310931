"""Reading the files and pipes that users give to a command."""
