# Time per epoch, with sub-sessions for the baselines. The dataset is small because Caser is slow on long windows.
data: ml-100k/u.data.gz
splitting: {method: users, test_fraction: 0.45, validation_fraction: 0.05, predict: last, seen: keep}
metrics: mrr@5,hr@5,ndcg@5,mrr@20,hr@20,ndcg@20
settings: {dim: 64, epochs: 1}
entrants:
  NextItNet: {config: ../paper/nextitnet.yaml, block: a, batch_size: 32, dilations: [1, 2, 4, 8, 1, 2, 4, 8]}
  GRURec: {config: ../paper/grurec.yaml, batch_size: 128}
  Caser: {config: ../paper/caser-softmax.yaml, batch_size: 128}
parts:
  windows of 5: {windows: {length: 5}, settings: {length: 4}}
  windows of 20: {windows: {length: 20}, settings: {length: 19}}
  windows of 50: {windows: {length: 50}, settings: {length: 49}}
