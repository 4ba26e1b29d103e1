"""GGUF, llama.cpp's format: finding a model's files, and what their headers say. No weight is read here."""
