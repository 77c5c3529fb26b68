"""From a request to prompt token ids: templates, history and truncation."""
