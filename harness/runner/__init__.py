"""The parent process's side of each stage of a run. Nothing here imports torch or a model.

`harness.pipeline` calls the stages in order. `options` reads what the user asked for, `planning` loads the models,
`preparing` builds and verifies each case, `timing` times the cases, and `storing` writes the results. The stages start
workers through `processes`, and learn about the machine from `host`.
"""
