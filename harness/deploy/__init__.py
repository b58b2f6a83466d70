"""Write the folder of `torchderby save`, which holds a verified artefact and runs without torchderby.

`bundle` and `folder` are for the parent process, and import no torch. `packing` and `verify_bundle` run in a worker.
`runtime` is copied into each folder, so it imports nothing from torchderby. The parts that depend on the compiler come
from `Backend.deployment`.
"""
