"""The tests. This file keeps a stray `tests` package of some library from taking the name."""
