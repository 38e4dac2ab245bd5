# The settings of quick.yaml with two blocks of gated-scan.
model: gated-scan
decay_epochs: 5
dim: 64
blocks: 2
batch_size: 16
learning_rate: 0.008
dropout: 0.1
averaging: 0.99
