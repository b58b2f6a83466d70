"""The tasks that a model can have, such as classification or detection.

A task says how outputs become predictions, how far those may differ at a reduced precision, how they are scored against
labels, and what a saved folder prints. To add one, subclass `task.Task` in a new module here, and list it in `TASKS`.
The parent process reads this list, so this file must not import torch.
"""

# The class of each task that `--task` and `Workload.task` can name. A kind of program may add its own.
TASKS = {
    "classification": "harness.verify.tasks.classification:Classification",
    "detection": "harness.verify.tasks.detection:Detection",
    "embedding": "harness.verify.tasks.embedding:Embedding",
    "segmentation": "harness.verify.tasks.segmentation:Segmentation",
    "regression": "harness.verify.tasks.regression:Regression",
}
OWN_METRIC = "own metric"  # The task of a model that is judged by the user's own function.
