"""The states that requests have reached, with their masks, within a limit on memory."""

from __future__ import annotations

import threading
import weakref

from corellm_guided._memo.states import Opaque, State, String

MAX_BYTES = 128 * 2**20
_NODE_BYTES, _EDGE_BYTES, _ALTERNATIVE_BYTES = 800, 40, 240


class Node(dict[int, "Node"]):
    """A state, and the node that each byte leads to, which is found when first asked for."""

    __slots__ = ("forced", "mask", "shared", "state", "table")

    def __init__(self, table: Table, state: State) -> None:
        self.table, self.state = table, state
        self.shared = not isinstance(state, Opaque)
        """Whether all who reach it have the same mask."""
        self.mask: bytes | None = None
        self.forced: bytes | None = None

    def __missing__(self, byte: int) -> Node:
        self.table.memory.used += _EDGE_BYTES
        node = self[byte] = self.table.node(self.state.after(bytes([byte])))
        return node


class Table:
    """The nodes of one grammar. Threads may race on it: at worst, they repeat some work."""

    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        self._nodes: dict[State, Node] = {}
        self._masks: dict[bytes, bytes] = {}

    def node(self, state: State) -> Node:
        node = self._nodes.get(state)
        if node is None:
            alternatives = len(state.progress or ()) if isinstance(state, String) else 0
            self.memory.spend(_NODE_BYTES + alternatives * _ALTERNATIVE_BYTES)
            node = self._nodes[state] = Node(self, state)
        return node

    def keep(self, node: Node, mask: bytes) -> None:
        """Many states have the same mask, and share one copy of it."""
        if mask not in self._masks:
            self.memory.spend(len(mask))
        node.mask = self._masks.setdefault(mask, mask)

    def clear(self) -> None:
        """A request that stands on a dropped node goes on from there, into new ones."""
        nodes, self._nodes, self._masks = self._nodes, {}, {}
        for node in list(nodes.values()):
            node.clear()
            node.mask = None


class Memory:
    """All tables of an engine. When they outgrow the limit, they all start afresh."""

    def __init__(self) -> None:
        self.used = 0
        self._tables: weakref.WeakSet[Table] = weakref.WeakSet()
        self._lock = threading.Lock()

    def new_table(self) -> Table:
        table = Table(self)
        with self._lock:
            self._tables.add(table)
        return table

    def spend(self, size: int) -> None:
        if self.used + size > MAX_BYTES:
            with self._lock:
                self.used = 0
                for table in self._tables:
                    table.clear()
        self.used += size
