"""Bounds the cancels that wait in the `tokens` stream for a request, which may never come."""

import heapq
import re
from collections import defaultdict

from ..broker.layout import Streams
from ..broker.room import MESSAGE_OVERHEAD_BYTES
from ..broker.stream import Stored

_EARLY_CANCEL = re.compile(rb'\{"v":\d+,"type":"early_cancel"')
_SHARE_OF_STREAM = 0.1
_MAX_KEPT = 100_000
_BATCH = 512


class EarlyCancels:
    def __init__(self) -> None:
        self._by_tenant: defaultdict[str, dict[str, int]] = defaultdict(dict)
        """Each waiting cancel's id and sequence, oldest first."""
        self._count = 0

    def note(self, message: Stored) -> None:
        """Take the next record of the stream."""
        *_, tenant, id = message.subject.split(".")
        self._forget(tenant, id)
        if _EARLY_CANCEL.match(message.data):
            self._by_tenant[tenant][id] = message.seq
            self._count += 1

    async def delete_excess(self, streams: Streams, stream_limit: float) -> int:
        """Delete the oldest cancels of the tenants that have the most, and say how many."""
        excess = self._count - int(min(_SHARE_OF_STREAM * stream_limit / MESSAGE_OVERHEAD_BYTES, _MAX_KEPT))
        if excess <= 0:
            return 0
        largest, seqs = [(-len(ids), tenant) for tenant, ids in self._by_tenant.items()], []
        heapq.heapify(largest)
        for _ in range(min(excess, _BATCH)):
            negated, tenant = largest[0]
            heapq.heapreplace(largest, (negated + 1, tenant))
            id, seq = next(iter(self._by_tenant[tenant].items()))
            self._forget(tenant, id)
            # A request that waits for admission has come, and its cancel will go with its log.
            if not await streams.requests.last(streams.requests.subject(tenant, id)):
                seqs.append(seq)
        await streams.tokens.delete_all(seqs)
        return len(seqs)

    def _forget(self, tenant: str, id: str) -> None:
        if (ids := self._by_tenant.get(tenant)) and ids.pop(id, None):
            self._count -= 1
            if not ids:
                del self._by_tenant[tenant]
