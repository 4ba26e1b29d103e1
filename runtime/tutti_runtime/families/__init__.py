"""For each model family: its `FamilySpec`, its tiny checkpoint, and the code that its stages share."""
