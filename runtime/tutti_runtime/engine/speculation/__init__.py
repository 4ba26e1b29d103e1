"""Speculative decoding: a step also computes the rows of a few guessed tokens, its draft.

Each position is then sampled as it always is, and the next row is used if its guess was that very token. A
draw depends only on the logits, the seed and the position, so a draft changes no token.
"""
