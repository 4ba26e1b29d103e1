"""Piper's talker: its phonemizer, text encoder and prosody."""

from tutti_talker.families.piper.talker import PiperTalker

__all__ = ["PiperTalker"]
