# The GRU baseline of Yuan et al., WSDM 2019, with the settings of their released script: the loss is on the
# last position of each window and of its prefixes. For a fair comparison, use `--set train_on=all`.
model: grurec
dim: 100
hidden_dim: 64
blocks: 2
train_on: last
outer_norm: false
tied: false
item_bias: true
dropout: 0.5
input_dropout: 0
use_time: false
repeat_head: false
look_ahead: 0
label_smoothing: 0
hide_seen: false
length: 20  # The paper's windows have 5 to 100 items.
batch_size: 512
optimizer: adamw
learning_rate: 0.001
schedule_type: constant
warmup_steps: 0
beta2: 0.999
weight_decay: 0
averaging: 0
