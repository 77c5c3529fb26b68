"""Tool calls: offering tools to a model, and reading its calls."""
