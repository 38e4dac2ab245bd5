# Wang, Yuan et al., "StackRec", SIGIR 2021, with the settings of the authors' example: 16 gated blocks, which
# `--grow` doubles. The authors sample 20% of the items as negatives; set `negatives` for your catalogue.
model: nextitnet
dim: 64
blocks: 16
dilations: [1, 4]
rezero: true
growth: adjacent
negatives: 4096
recurrent_block: false
outer_norm: false
tied: false
item_bias: true
dropout: 0
input_dropout: 0
use_time: false
repeat_head: false
look_ahead: 0
batch_size: 256
optimizer: adamw
learning_rate: 0.001
schedule_type: constant
warmup_steps: 0
beta2: 0.999
weight_decay: 0
averaging: 0
