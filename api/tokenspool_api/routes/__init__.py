"""One module for each family of routes. The app includes every module's `router`."""
