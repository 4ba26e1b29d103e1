"""The thinker on unmodified vLLM, through its plugin points. Start reading at `loader`."""
