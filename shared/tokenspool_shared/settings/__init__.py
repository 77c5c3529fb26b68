"""Settings, one module a topic. `sources.load_settings` reads them from flags, variables and files."""
