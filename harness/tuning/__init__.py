"""The search of `tune`, which looks for the fastest build that is right.

`search` decides what to try, `float_layers` which layers to keep in fp32, `attempts` has them built and judged, and
`brief_timer` times them.
"""
