"""The user's turns: when each starts and ends, and what becomes of its sound."""
