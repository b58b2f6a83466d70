"""A plan on a Ray cluster: each model goes to a node, which runs the pipeline and sends back what it stores."""
