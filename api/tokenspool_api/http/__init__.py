"""What every route needs of HTTP: errors, bodies, server-sent events and the gate."""
