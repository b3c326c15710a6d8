"""What a model works out once for each shape of its inputs."""

from collections.abc import Hashable
from typing import TypeVar

_MOST = 256

Plan = TypeVar("Plan")


class Plans(dict[Hashable, Plan]):
    """It forgets them all when it is full, which needs no lock and no bookkeeping at each call."""

    def keep(self, key: Hashable, plan: Plan) -> Plan:
        if len(self) >= _MOST:
            self.clear()
        self[key] = plan
        return plan
