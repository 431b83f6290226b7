"""The sampling settings that a model's publisher recommends."""

import logging
from collections.abc import Mapping
from typing import Any

from leadout.errors import LeadoutError
from leadout.settings import Settings

RECOMMENDABLE = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty")

log = logging.getLogger("leadout")


def recommended_sampling(config: Mapping[str, Any]) -> dict[str, Any]:
    """The valid settings in a checkpoint's `sampling_config`. An invalid one gets a warning."""
    if config.get("do_sample") is False:
        return {"temperature": 0.0}
    values = {"temperature": 1.0} if config.get("do_sample") else {}
    for name in RECOMMENDABLE:
        if (value := config.get(name)) is None:
            continue
        try:
            values[name] = getattr(Settings(**{name: value}), name)
        except LeadoutError as error:
            log.warning("the model's recommended %s is not used: %s", name, error)
    return values
