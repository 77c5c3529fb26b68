"""An owner's name, and its limits and usage as they are shown."""

import re

from tokenspool_api.callers import ADMIN
from tokenspool_api.services import Services
from tokenspool_shared.errors import Refusal
from tokenspool_shared.frozen import Frozen
from tokenspool_shared.store.fleet.access import Consumption, Limits

_NAME = re.compile(r"\w[\w.@+-]{0,99}")


class OwnerView(Frozen):
    """`limits` are those in force. `usage` is over all finished jobs, and `models` splits it."""

    owner: str
    limits: Limits
    usage: Consumption
    models: dict[str, Consumption]


def check_owner(name: str) -> str:
    if name == ADMIN.owner:
        raise Refusal("invalid_value", f"owner: {name!r} is the admin key's. Choose another name.", param="owner")
    if not _NAME.fullmatch(name):
        message = "owner: give up to 100 letters, digits or any of _.@+-, beginning with a letter or a digit."
        raise Refusal("invalid_value", message, param="owner")
    return name


async def owner_view(services: Services, owner: str) -> OwnerView:
    own, models = await services.access.owners.get(owner), await services.access.usage(owner)
    caller = ADMIN if owner == ADMIN.owner else services.policy.keyring.caller(owner, own)
    totals = {name: sum(getattr(used, name) for used in models.values()) for name in Consumption.model_fields}
    limits = Limits(**{name: getattr(caller, name) for name in Limits.model_fields})
    return OwnerView(owner=owner, limits=limits, usage=Consumption(**totals), models=models)
