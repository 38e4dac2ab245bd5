# NextItNet against GRURec, Caser and popularity, with and without sub-sessions. The paper samples a subset of its
# songs, so this samples 1,000 movies of MovieLens 1M.
data: ml-1m/ML-1M.txt.gz
items: 1000
splitting: {method: users, test_fraction: 0.45, validation_fraction: 0.05, predict: last, seen: keep}
metrics: mrr@5,hr@5,ndcg@5,mrr@20,hr@20,ndcg@20
settings: {dim: 64, epochs: 30, patience: 3}
entrants:
  popularity: {model: popularity}
  NextItNet: {config: ../paper/nextitnet.yaml, block: a, batch_size: 32, dilations: [1, 2, 4]}
  GRURec: {config: ../paper/grurec.yaml, batch_size: 128}
  Caser: {config: ../paper/caser-softmax.yaml, batch_size: 128}
  GRURec without sub-sessions: {config: ../paper/grurec.yaml, batch_size: 32, sub_sessions: false}
  Caser without sub-sessions: {config: ../paper/caser-softmax.yaml, batch_size: 32, sub_sessions: false}
  NextItNet, jaxrec's recipe: {model: nextitnet, batch_size: 32}
parts:
  windows of 5:
    windows: {length: 5}
    settings: {length: 4}
  windows of 10:
    windows: {length: 10}
    settings: {length: 9}
  windows of 20:
    windows: {length: 20}
    settings: {length: 19}
    train_seconds: 240
    entrants:
      NextItNet: {config: ../paper/nextitnet.yaml, block: a, batch_size: 32, dilations: [1, 2, 4, 8, 1, 2, 4, 8]}
