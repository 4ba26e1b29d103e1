"""SmolVLM, SmolVLM2 and Idefics3: Llama's decoder, with a SigLIP encoder that sees square tiles."""
