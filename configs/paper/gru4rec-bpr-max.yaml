# The BPR-max loss of Hidasi and Karatzoglou, CIKM 2018, with the authors' settings for RetailRocket.
model: gru4rec
epochs: 10
dim: 224
embedding: shared
loss: bpr-max
bpreg: 1.95
elu: 0.5
negatives: 2048
popularity_exponent: 0.4
input_dropout: 0.5
dropout: 0.05
batch_size: 80
learning_rate: 0.05
momentum: 0.4
