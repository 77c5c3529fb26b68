"""Tool calls: reading them in any format, and holding them to their schemas."""
