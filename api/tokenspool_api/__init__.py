"""The HTTP service. `app.py` puts its folders together."""
