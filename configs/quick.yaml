# A small NextItNet that reaches most of the default model's accuracy in minutes on a laptop.
# The other options, such as length, look_ahead and the recurrent block, are computed from the data.
model: nextitnet
decay_epochs: 5
dim: 64
blocks: 1
batch_size: 16
learning_rate: 0.008
dropout: 0.1
averaging: 0.99
