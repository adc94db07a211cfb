"""What an adapter needs to import another project's kernel files."""

from kvgate.engines.peer import Peer, StandIns, capability, interpreted

__all__ = ["Peer", "StandIns", "capability", "interpreted"]
