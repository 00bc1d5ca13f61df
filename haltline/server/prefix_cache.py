"""A prefix cache for each tenant, so that none can tell what another has sent."""

import copy
import hashlib
import json
from typing import Any

from haltline.bundle.policies import LivePolicy
from haltline.engine.client.reader import Reader
from haltline.monitor.decision import TOP_LEVEL


def reader_for(reader: Reader, policy: LivePolicy, shares_cache: bool) -> Reader:
    """Every prompt that goes through it, the monitor's own too, has the tenant in its salt."""
    reader = reader.using(policy.weights_id)
    if shares_cache:
        return reader

    def generate(prompt: dict[str, Any], *args: Any, **options: Any) -> Any:
        salt = prompt.get("cache_salt")
        # A client's own salt is hashed at the top level too, or it could name a tenant's.
        if salt or policy.tenant != TOP_LEVEL:
            salt = hashlib.sha256(json.dumps([policy.tenant, salt]).encode()).hexdigest()
            prompt = prompt | {"cache_salt": salt}
        return reader.stock_generate(prompt, *args, **options)

    own = copy.copy(reader)
    own.stock_generate = generate
    return own
