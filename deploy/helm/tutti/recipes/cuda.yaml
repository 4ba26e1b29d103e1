# Four GPUs, one for each stage, and a spare one for updates.
device: cuda
cards: {spare: true}
