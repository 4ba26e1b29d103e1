"""Continuous batching over a paged KV cache, for any autoregressive model.

A row is one token position, in a sequence or in a step's flattened batch: one row of the [rows, hidden]
tensors that the decoder runs on. It may hold a text token, a media embedding or the talker's input.
"""
