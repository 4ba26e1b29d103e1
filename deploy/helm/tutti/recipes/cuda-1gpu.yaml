# One GPU, which all stages share.
device: cuda
singlePod: {cards: 1}
vision: {cards: 1}
