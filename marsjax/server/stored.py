"""The responses that a client may go on from, within a bound on their memory."""

import collections
import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from marsjax.server.requests import ChatMessage

MAX_STORED_BYTES = 2**26
_BYTES_OF_A_NODE = 320  # Python's objects around a node's text


class _Node(NamedTuple):
    parent: str | None
    text: str
    """An item's JSON, or "" if the node only gives an id to its parent."""


class StoredResponses:
    """Conversations as a tree of items, from which those that were used longest ago are dropped.

    An item is keyed by all that leads up to it. So a conversation's start is held once, whether
    its client names the previous response or sends everything again.
    """

    def __init__(self) -> None:
        self.size = 0
        """About how many bytes are held."""
        # A node is always behind its descendants, so dropping the first breaks no conversation.
        self._nodes = collections.OrderedDict[str, _Node]()

    def add(self, items: Sequence[ChatMessage], ids: Mapping[str, int]) -> None:
        """Stores a conversation. `ids` name some of its items, by their positions."""
        path: dict[str, _Node] = {}
        parent = None
        for item in items:
            text = json.dumps(item)
            key = hashlib.blake2b(f"{parent}{text}".encode(), digest_size=16).hexdigest()
            path[key], parent = _Node(parent, text), key
        keys = list(path)
        path |= {name: _Node(keys[position], "") for name, position in ids.items()}
        if sum(map(_size_of, path.values())) > MAX_STORED_BYTES:
            return  # it would push out all the others, and then itself
        for key, node in reversed(path.items()):
            if key not in self._nodes:
                self._nodes[key] = node
                self.size += _size_of(node)
            self._nodes.move_to_end(key)
        while self.size > MAX_STORED_BYTES:
            self.size -= _size_of(self._nodes.popitem(last=False)[1])

    def item(self, name: str) -> ChatMessage | None:
        """Returns the item that has an id, or None if there is none."""
        node = self._named(name)
        return json.loads(node.text) if node else None

    def conversation(self, name: str) -> list[ChatMessage] | None:
        """Returns the items up to the one that has an id, which are then the last to be dropped.

        It returns None if no item has that id.
        """
        if self._named(name) is None:
            return None
        key: str | None = name
        items = []
        while key:
            self._nodes.move_to_end(key)
            key, text = self._nodes[key]
            if text:
                items.append(json.loads(text))
        return items[::-1]

    def _named(self, name: str) -> _Node | None:
        node = self._nodes.get(name)
        return self._nodes[node.parent] if node and node.parent and not node.text else None


def _size_of(node: _Node) -> int:
    return _BYTES_OF_A_NODE + len(node.text)
