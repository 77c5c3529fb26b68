"""Jobs in Redis: records, lines, claims and logs."""
