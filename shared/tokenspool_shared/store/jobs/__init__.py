"""Jobs in Redis: records, queues, claims and logs."""
