"""The parts of `tokenspool up`: the services of one machine, and their supervisor."""
