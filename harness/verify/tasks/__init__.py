"""The tasks that a model can have, such as classification or detection.

A task says how outputs become predictions, how far predictions may differ at a reduced precision, how they are scored
against labels, and what a saved folder prints. To add a task, subclass `task.Task` in a new module here, and list the
class in `TASKS`. The parent process reads that list, so this file must not import torch.
"""

# The class of each task that `--task` and `Workload.task` can name. A kind of workload may add its own tasks.
TASKS = {
    "classification": "harness.verify.tasks.classification:Classification",
    "detection": "harness.verify.tasks.detection:Detection",
    "embedding": "harness.verify.tasks.embedding:Embedding",
    "segmentation": "harness.verify.tasks.segmentation:Segmentation",
    "regression": "harness.verify.tasks.regression:Regression",
    "ranking": "harness.verify.tasks.ranking:Ranking",
    "tagging": "harness.verify.tasks.tagging:Tagging",
    "answering": "harness.verify.tasks.answering:Answering",
    "speech": "harness.verify.tasks.speech:Speech",
}
OWN_METRIC = "own metric"  # the task of a model that is judged by the user's own function
