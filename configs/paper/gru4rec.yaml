# Hidasi and Karatzoglou, "Recurrent Neural Networks with Top-k Gains for Session-based Recommendations",
# CIKM 2018, with the authors' settings for RSC15. Their parameter files also work as configs.
model: gru4rec
epochs: 10
dim: 100
embedding: shared
loss: cross-entropy
logq: 1
negatives: 2048
popularity_exponent: 0.75
input_dropout: 0.1
dropout: 0
batch_size: 32
learning_rate: 0.1
momentum: 0
