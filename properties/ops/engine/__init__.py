"""A whole serving engine, whose every token is judged against its request's own history."""

from .backend import Backend, Capabilities
from .case import Case

__all__ = ["Backend", "Capabilities", "Case"]
