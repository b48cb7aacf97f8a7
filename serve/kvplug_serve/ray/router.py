"""Routing by prefix, through Ray Serve's hooks."""

from collections import Counter
from typing import Any

from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from kvplug_serve.ray.prefixes import PrefixTable, prefix_hashes


class PrefixRouter(RequestRouter):
    # Ray passes over a replica that is this slow to give its queue's length. Its 0.1 s is too little for a busy one.
    queue_len_response_deadline_s = 10.0

    def initialize_state(self, **_: Any) -> None:
        self._table = PrefixTable()
        self._sent: Counter[ReplicaID] = Counter()
        # Chosen but not yet sent. Without these, a whole burst would see the same idle replica.
        self._chosen: dict[object, ReplicaID] = {}

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        if pending_request is None:
            return [candidate_replicas]
        pending_request.routing_context.should_backoff = True
        if self._chosen.pop(pending_request.future, None) is None:
            pending_request.future.add_done_callback(lambda future: self._chosen.pop(future, None))
        replicas = {replica.replica_id: replica for replica in candidate_replicas}
        loads = self._sent + Counter(self._chosen.values())
        ranked = self._table.rank(_hashes(pending_request), {name: loads[name] for name in replicas})
        self._chosen[pending_request.future] = ranked[0]
        return [[replicas[name]] for name in ranked]

    def on_send_request(self, replica_id: ReplicaID) -> None:
        super().on_send_request(replica_id)
        self._sent[replica_id] += 1

    def on_request_routed(self, pending_request: PendingRequest, replica_id: ReplicaID, result: object) -> None:
        self._table.remember(_hashes(pending_request), replica_id)

    def on_request_completed(self, replica_id: ReplicaID, internal_request_id: str) -> None:
        self._sent -= Counter([replica_id])


def _hashes(request: PendingRequest) -> list[int]:
    return prefix_hashes(request.args[0].prompts[0])
