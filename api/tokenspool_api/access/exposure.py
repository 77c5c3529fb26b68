"""The check at start that an API beyond loopback has a key."""

import asyncio
import logging

from tokenspool_shared.errors import StartError
from tokenspool_shared.loopback import is_loopback
from tokenspool_shared.settings.api import ApiSettings
from tokenspool_shared.store.database import AsyncDatabase, StoreUnavailable
from tokenspool_shared.store.fleet.access import AccessStore

logger = logging.getLogger(__name__)


async def check_exposure(settings: ApiSettings) -> None:
    if is_loopback(settings.host) or settings.api_keys:
        return
    if settings.no_auth:
        logger.warning("Until a key is made, anyone who can reach %s may run jobs and read them.", settings.host)
    elif not settings.admin_key and not await _has_stored_keys(settings):
        raise StartError(
            f"The API has no keys, so it listens only on loopback, and not on {settings.host!r}. "
            "Set TOKENSPOOL_API_KEYS or TOKENSPOOL_ADMIN_KEY, or give --no-auth to let anyone in."
        )


async def _has_stored_keys(settings: ApiSettings) -> bool:
    database = AsyncDatabase(settings)
    try:
        while True:
            try:
                return bool(await AccessStore(database).keys.all())
            except StoreUnavailable:
                await asyncio.sleep(0.2)
    finally:
        await database.close()
