"""Finds the longest prefix of a sequence that the cluster's stores can supply, and brings it to the stages' nodes."""

import asyncio
import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cluster.kv_store import LayerMask
from cluster.peers.kv_exchange import KvExchange, Wanted
from cluster.ring.lasting.keys import ContentKeys, layers_by_pool
from engines.batch import PAGE_TOKENS, pages_behind
from engines.capabilities import Capabilities
from engines.kv_pools import KvPools, StateKind
from topology.state import NodeId, Plan


class Need(NamedTuple):
    """A page, or the snapshot at its end, without which a sequence can't resume."""

    pool: StateKind
    page: int  # its place in the sequence


@dataclass(frozen=True)
class Holdings:
    """What the stores have of one sequence."""

    keys: dict[str, list[bytes]]  # each page's content key, by backend
    layers: dict[NodeId, dict[bytes, LayerMask]]  # by content key

    def anywhere(self, key: bytes) -> LayerMask:
        return functools.reduce(operator.or_, (held[key] for held in self.layers.values()))


@dataclass(frozen=True)
class _Stage:
    node: NodeId
    backend: str
    layers: dict[StateKind, LayerMask]


def needs_of(pages: int, pools: KvPools, capabilities: Capabilities) -> list[Need]:
    """Lists what a sequence needs, beside its first `pages` pages of the main pool, to resume after them."""
    needs = []
    if capabilities.recurrent and pages:
        needs.append(Need(StateKind.RECURRENT, pages - 1))
    if pools.window_pages:
        behind = pages_behind(pages * PAGE_TOKENS, capabilities.window)
        needs += [Need(StateKind.WINDOWED, page) for page in reversed(behind)]
    return needs


class KvFinder:
    """It runs on the head's event loop. `backends` has one for each stage."""

    def __init__(
        self,
        plan: Plan,
        backends: Sequence[str],
        pools: KvPools,
        capabilities: Capabilities,
        exchange: KvExchange,
    ) -> None:
        self._model = plan.model.name
        self._pools = pools
        self._capabilities = capabilities
        self._exchange = exchange
        self._keys = {backend: ContentKeys(plan.model, backend) for backend in backends}
        self._stages = [
            _Stage(stage.node, backend, layers_by_pool(stage.layers, capabilities, pools))
            for stage, backend in zip(plan.stages, backends, strict=True)
        ]

    async def find(self, page_keys: Sequence[bytes]) -> Holdings:
        """Asks every node at once."""
        keys = await self._exchange.on_thread(self._content_keys, page_keys)
        asked = [key for own in keys.values() for key in own]
        nodes = self._exchange.nodes()
        answers = await asyncio.gather(*(self._exchange.find(node, self._model, asked) for node in nodes))
        layers = {
            node: dict(zip(asked, held, strict=True)) for node, held in zip(nodes, answers, strict=True)
        }
        return Holdings(keys, layers)

    def is_stored(self, holdings: Holdings, need: Need) -> bool:
        return not any(
            stage.layers[need.pool] & ~holdings.anywhere(holdings.keys[stage.backend][need.page])
            for stage in self._stages
        )

    def without_copies(self, holdings: Holdings, needs: Sequence[Need]) -> list[Need]:
        """Returns those that some stage lacks on its own node or, if there are other nodes, on any of those."""

        def is_safe(stage: _Stage, need: Need) -> bool:
            key = holdings.keys[stage.backend][need.page]
            own = holdings.layers.get(stage.node, {}).get(key, 0)
            others = [held[key] for node, held in holdings.layers.items() if node != stage.node]
            copied = own & functools.reduce(operator.or_, others) if others else own
            return not stage.layers[need.pool] & ~copied

        return [need for need in needs if not all(is_safe(stage, need) for stage in self._stages)]

    def longest_prefix(self, pages: int, is_available: Callable[[Need], bool]) -> list[Need]:
        """Returns all that the longest prefix needs, of those within so many pages that can be resumed."""
        main: list[Need] = []
        while len(main) < pages and is_available(Need(StateKind.PAGED, len(main))):
            main.append(Need(StateKind.PAGED, len(main)))
        while not all(map(is_available, needs_of(len(main), self._pools, self._capabilities))):
            main.pop()
        return main + needs_of(len(main), self._pools, self._capabilities)

    async def gather(self, holdings: Holdings, needs: Sequence[Need]) -> None:
        """Returns once each stage's node has fetched what it lacked, or has failed to."""
        wanted = await self._exchange.on_thread(self._lacking, holdings, needs)
        await asyncio.gather(
            *(self._exchange.gather(node, self._model, some) for node, some in wanted.items())
        )

    def _content_keys(self, page_keys: Sequence[bytes]) -> dict[str, list[bytes]]:
        return {backend: list(map(keys.of, page_keys)) for backend, keys in self._keys.items()}

    def _lacking(self, holdings: Holdings, needs: Sequence[Need]) -> dict[NodeId, list[Wanted]]:
        wanted = defaultdict(list)
        for stage in self._stages:
            for need in needs:
                key = holdings.keys[stage.backend][need.page]
                lacking = stage.layers[need.pool] & ~holdings.layers.get(stage.node, {}).get(key, 0)
                for holder, held in holdings.layers.items():
                    if lacking & held[key]:
                        wanted[stage.node].append(Wanted(key, lacking & held[key], holder))
                        lacking &= ~held[key]
        return wanted
