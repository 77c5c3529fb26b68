"""The HTTP service: routes, the stream relay and housekeeping."""
