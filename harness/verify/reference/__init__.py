"""Choose a model's test inputs, and compute their right answers and error budgets."""
