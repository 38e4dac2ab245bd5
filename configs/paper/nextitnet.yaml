# Yuan et al., "A Simple Convolutional Generative Network for Next Item Recommendation", WSDM 2019,
# with the settings of the authors' released script.
model: nextitnet
dim: 100
block: b
dilations: [1, 2, 1, 2, 1, 2]
kernel_size: 3
residual: true
rezero: false
recurrent_block: false
outer_norm: false
tied: false
item_bias: true
dropout: 0
input_dropout: 0
use_time: false
repeat_head: false
look_ahead: 0
label_smoothing: 0
hide_seen: false
length: 100  # The paper's longest window.
batch_size: 128
optimizer: adamw
learning_rate: 0.001
schedule_type: constant
warmup_steps: 0
beta2: 0.999
weight_decay: 0
averaging: 0
