# Sedhain et al., "AutoRec: Autoencoders Meet Collaborative Filtering", WWW 2015: item-based, 500 hidden units, no
# dropout. The paper uses RProp, so the learning rate is not the paper's. Use with --predict rating.
model: autorec
rows: item
dim: 500
dropout: 0
averaging: 0
learning_rate: 0.001
l2: 100
