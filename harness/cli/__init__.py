"""The `torchderby` command, which parses flags, calls the other packages and prints their results.

No other package prints to the user's terminal. Each command is a function that takes the command's flags as keyword
arguments and returns the exit status.
"""
