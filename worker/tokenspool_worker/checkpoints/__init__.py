"""Finding, fetching and identifying a model's files."""
