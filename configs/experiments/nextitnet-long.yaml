# Windows of 50 and 100 events, on all of MovieLens 1M. Sub-sessions would take days on a CPU, so the GRU predicts
# at every position instead, which gives the same loss.
data: ml-1m/ML-1M.txt.gz
splitting: {method: users, test_fraction: 0.45, validation_fraction: 0.05, predict: last, seen: keep}
metrics: mrr@5,hr@5,ndcg@5,mrr@20,hr@20,ndcg@20
settings: {dim: 64, epochs: 30, patience: 3}
train_seconds: 150
entrants:
  popularity: {model: popularity}
  NextItNet: {config: ../paper/nextitnet.yaml, block: a, batch_size: 32, dilations: [1, 2, 4, 8, 1, 2, 4, 8]}
  GRURec at all positions: {config: ../paper/grurec.yaml, batch_size: 32, train_on: all}
  GRURec without sub-sessions: {config: ../paper/grurec.yaml, batch_size: 32, sub_sessions: false}
parts:
  windows of 50:
    windows: {length: 50}
    settings: {length: 49}
  windows of 100:
    windows: {length: 100}
    settings: {length: 99}
