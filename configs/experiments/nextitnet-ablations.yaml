# NextItNet ablations: residual connections, the two block types and the embedding size.
data: ml-1m/ML-1M.txt.gz
items: 1000
windows: {length: 10}
splitting: {method: users, test_fraction: 0.45, validation_fraction: 0.05, predict: last, seen: keep}
metrics: mrr@5,hr@5,ndcg@5,mrr@20,hr@20,ndcg@20
settings: {dim: 64, length: 9, epochs: 30, patience: 3}
parts:
  blocks:
    entrants:
      block (a): {config: ../paper/nextitnet.yaml, block: a, batch_size: 32, dilations: [1, 2, 4]}
      block (a), not residual: {config: ../paper/nextitnet.yaml, block: a, batch_size: 32, dilations: [1, 2, 4], residual: false}
      block (b): {config: ../paper/nextitnet.yaml, block: b, batch_size: 32, dilations: [1, 2, 4]}
      block (b), not residual: {config: ../paper/nextitnet.yaml, block: b, batch_size: 32, dilations: [1, 2, 4], residual: false}
  embeddings:
    entrants:
      size 16: {config: ../paper/nextitnet.yaml, block: a, batch_size: 32, dilations: [1, 2, 4], dim: 16}
      size 32: {config: ../paper/nextitnet.yaml, block: a, batch_size: 32, dilations: [1, 2, 4], dim: 32}
      size 64: {config: ../paper/nextitnet.yaml, block: a, batch_size: 32, dilations: [1, 2, 4], dim: 64}
      size 128: {config: ../paper/nextitnet.yaml, block: a, batch_size: 32, dilations: [1, 2, 4], dim: 128}
