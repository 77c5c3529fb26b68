"""Finds the route that a client means where its base URL has `/v1` once too often, or not at all."""

import re
from collections.abc import Iterable

from starlette.routing import BaseRoute, Route

_PATH = re.compile(r"(?:/+v1(?=/))*/+(([^/]*).*)", re.DOTALL)


class BaseUrls:
    """A path's first name after any `/v1` tells whether its route is under `/v1`.

    Only what clients post to has other paths, and the list of models. A proxy may rely on the paths of the rest.
    """

    def __init__(self, routes: Iterable[BaseRoute]) -> None:
        posted = [route.path for route in routes if isinstance(route, Route) and "POST" in (route.methods or ())]
        paths = filter(None, map(_PATH.fullmatch, [*posted, "/v1/models"]))
        self._base_by_name = {path[2]: path[0][: path.start(1)] for path in paths if path[2] not in ("", "admin")}

    def meant(self, path: str) -> str:
        parts = _PATH.fullmatch(path)
        base = parts and self._base_by_name.get(parts[2])
        return base + parts[1] if parts and base else path
