"""MiniMind-O's talker and its voice cloning."""

from tutti_talker.families.minimind_o.talker import MiniMindTalker

__all__ = ["MiniMindTalker"]
