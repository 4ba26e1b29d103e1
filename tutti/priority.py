"""The metadata that tells a stage (see `PriorityService`) or a gateway whether a call is heard live."""

PRIORITY_KEY = "tutti-priority"
BACKGROUND = "background"
