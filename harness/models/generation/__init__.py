"""Text generation with a model of transformers."""
