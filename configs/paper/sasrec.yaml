# SASRec with the full softmax, at the settings of Klenitskiy and Vasilev, "Turning Dross Into Gold Loss",
# RecSys 2023, for MovieLens 1M. For other datasets they use length 50.
model: sasrec
epochs: 100
patience: 10
dim: 64
blocks: 2
heads: 1
positions: learned
expansion: 1
dropout: 0.1
input_dropout: 0.1
use_time: false
repeat_head: false
look_ahead: 0
label_smoothing: 0
hide_seen: false
length: 200
batch_size: 128
optimizer: adamw
learning_rate: 0.001
schedule_type: constant
warmup_steps: 0
beta2: 0.999
weight_decay: 0
averaging: 0
