"""The processes that an engine starts."""

import psutil


def has_ended(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def children_named(word):
    """This process's living children whose name has the word."""
    return [child for child in psutil.Process().children() if not has_ended(child) and word in child.name()]
