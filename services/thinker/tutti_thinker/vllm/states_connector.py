"""A KV connector that reads a talker's states out of vLLM's cache after each step.

They are sent as the connector's statistics, which vLLM sends to the stage along with the step's tokens. So
they need no socket of their own, and come in order, from whichever machine has the first rank.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
    SupportsHMA,
)
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorStats
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request

from tutti_runtime.stage.frames import to_wire

# vllm-ascend recognizes a cache-only layer by this name.
STATES_LAYER = "cache_only_layers"


def by_blocks(cache: Tensor) -> Tensor:
    """A view of the states as [blocks, block size, hidden].

    Their one head is the cache's second axis in vLLM 0.32, and its third in 0.23.
    """
    return cache.squeeze(1 if cache.shape[1] == 1 else 2)


@dataclass
class _Reader:
    name: str
    request: Request
    blocks: list[int] = field(default_factory=list)
    sent: int = 0


@dataclass
class _Slots(KVConnectorMetadata):
    """For each reader's name, the cache slots of its next rows once the step is done."""

    of: dict[str, list[int]]


class StatesConnector(KVConnectorBase_V1, SupportsHMA):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._group, self._block_size = next(
            (index, group.kv_cache_spec.block_size)
            for index, group in enumerate(self._kv_cache_config.kv_cache_groups)
            if any(name.startswith(STATES_LAYER) for name in group.layer_names)
        )
        self._readers: dict[str, _Reader] = {}
        self._rows: dict[str, bytes] = {}

    # In the scheduler

    def on_new_request(self, request: Request) -> None:
        if name := (request.sampling_params.extra_args or {}).get("states"):
            self._readers[request.request_id] = _Reader(name, request)

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> _Slots:
        self._note_blocks(scheduler_output)
        slots, size = {}, self._block_size
        for key, rows in scheduler_output.num_scheduled_tokens.items():
            # Rows from the prefix cache are sent too. Those computed again after a preemption are not.
            if (reader := self._readers.get(key)) and reader.request.num_computed_tokens + rows > reader.sent:
                new = range(reader.sent, reader.request.num_computed_tokens + rows)
                slots[reader.name] = [reader.blocks[row // size] * size + row % size for row in new]
                reader.sent = new.stop
        return _Slots(slots)

    def request_finished(self, request: Request, block_ids: object) -> tuple[bool, None]:
        self._readers.pop(request.request_id, None)
        return False, None

    request_finished_all_groups = request_finished

    def _note_blocks(self, step: SchedulerOutput) -> None:
        known = step.scheduled_cached_reqs
        given = [(new.req_id, new.block_ids) for new in step.scheduled_new_reqs]
        for key, blocks in (*given, *zip(known.req_ids, known.new_block_ids, strict=True)):
            if blocks and (reader := self._readers.get(key)):
                kept = [] if key in known.resumed_req_ids else reader.blocks
                reader.blocks = kept + blocks[self._group]

    # In each worker

    def register_kv_caches(self, kv_caches: dict[str, Tensor]) -> None:
        (self._cache,) = (by_blocks(x) for name, x in kv_caches.items() if name.startswith(STATES_LAYER))

    def wait_for_save(self) -> None:
        wanted = self._get_connector_metadata().of
        if wanted and get_tensor_model_parallel_rank() == 0:
            slots = torch.tensor([slot for own in wanted.values() for slot in own], device=self._cache.device)
            size = self._cache.shape[1]
            parts = self._cache[slots // size, slots % size].cpu().split(list(map(len, wanted.values())))
            self._rows = {
                name: to_wire(rows).SerializeToString() for name, rows in zip(wanted, parts, strict=True)
            }

    def get_kv_connector_stats(self) -> KVConnectorStats | None:
        rows, self._rows = self._rows, {}
        return KVConnectorStats(rows) if rows else None

    # This connector loads nothing into the cache.

    def get_num_new_matched_tokens(self, request: Request, num_computed_tokens: int) -> tuple[int, bool]:
        return 0, False

    def _ignore(self, *_: object, **__: object) -> None:
        pass

    update_state_after_alloc = start_load_kv = wait_for_layer_load = save_kv_layer = _ignore
