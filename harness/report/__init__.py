"""Shows stored runs in a terminal, as pages and as a site.

This package never changes the results folder, and writes only in the reports folder.
"""
