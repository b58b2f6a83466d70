"""Write the folder of `torchderby save`, which holds a verified artefact and runs without torchderby.

`bundle`, `folder` and `data_search` are for the parent process, and import no torch. The others run in a worker, but
`runtime` is copied into each folder, so it imports nothing from torchderby. The parts that depend on the compiler come
from `Backend.deployment`.
"""
