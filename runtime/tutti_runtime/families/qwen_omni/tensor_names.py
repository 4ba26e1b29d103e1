"""What the stages of Qwen2.5-Omni and Qwen3-Omni must agree on.

A thinker's rows are: the embeddings of the talker's lead tokens, each position of the prompt, then each
token of the reply that is to be spoken. The end token has no row. The thinkers also send the TOKEN_IDS and
POSITIONS of `tutti.tensors`.
"""

# Qwen2.5-Omni: the last hidden state, plus the token's embedding where the position is not media.
QWEN2_5_STATES = "qwen2_5_omni.states"
# Qwen3-Omni: the token's embedding, or at media the output of block `accept_hidden_layer`.
QWEN3_STATES = "qwen3_omni.states"

# int32 [codec frames, 1], 50 a second.
QWEN2_5_CODES = "qwen2_5_omni.codes"
# int32 [codec frames, num_code_groups], 12.5 a second.
QWEN3_CODES = "qwen3_omni.codes"
