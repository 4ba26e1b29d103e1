"""The metadata with which a gateway tells a stage whether a call is heard live. See `PriorityService`."""

PRIORITY_KEY = "tutti-priority"
BACKGROUND = "background"
