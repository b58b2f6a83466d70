"""Send each model to a Ray node, which runs the pipeline, and merge the results. Only this package imports Ray."""
