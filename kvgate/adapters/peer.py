"""The documented home of `Peer`, with which an adapter imports another project's kernel files."""

from kvgate.engines.peer import Peer

__all__ = ["Peer"]
