"""Compare a backend with eager on every input that has no float64 answer.

These *further inputs* are all of the user's examples, sizes inside a dynamic range, the remaining generated inputs, and
a sample of the timed calls. `choosing.py` runs eager on them once, in the reference stage, and `stored.py` keeps its
outputs. `screen.py` compares a backend's outputs with those. A call that the screen does not pass is never wrong for
that alone: `worker/further_checks.py` computes a float64 reference for that one input, and judges the call by the usual
rule.
"""
