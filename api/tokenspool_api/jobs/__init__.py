"""A job's way through the API, in any dialect: intake, the relay and waiting for its answer."""
