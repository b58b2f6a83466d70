"""Explain rows: find the layer that makes a row fail or be wrong and write a reproduction, or profile a correct row.

This package runs in the parent and does not import torch. The work that needs torch is done in workers, by
`harness.subgraphs`.
"""
