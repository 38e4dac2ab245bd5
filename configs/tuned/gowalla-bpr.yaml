# For Gowalla on LightGCN's split, selected by Recall@20 on held-out training pairs.
model: bpr
epochs: 600
l2: 0.004
item_bias: false
