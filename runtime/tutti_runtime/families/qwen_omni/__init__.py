"""The multimodal Qwen models: their specs, tiny checkpoints, and the tensor names that their stages share."""
