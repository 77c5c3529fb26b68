"""What `tokenspool up` is made of: the services of one machine, and their supervisor."""
