"""MiniMind-O's thinker and its encoders."""

from tutti_thinker.families.minimind_o.thinker import MiniMindThinker

__all__ = ["MiniMindThinker"]
