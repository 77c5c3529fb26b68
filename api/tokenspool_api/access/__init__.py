"""Who may call what: keys, owners, limits and web origins."""
