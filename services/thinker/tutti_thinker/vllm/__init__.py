"""The thinker on unmodified vLLM, through its plugin points. `loader` is the entry, and needs no vLLM."""
