# For Gowalla on LightGCN's split, selected by Recall@20 on held-out training pairs.
model: boostfm
dim: 64
rounds: 4
passes: 60
l2: 0.035
