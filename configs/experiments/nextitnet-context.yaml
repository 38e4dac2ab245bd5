# Fuses the user or each event's context with the embeddings, which Yuan's thesis proposes but does not measure.
# The context is column 1 (the user) or column 3 (the rating of each earlier movie).
data: ml-100k/u.data.gz
windows: {length: 10}
splitting: {method: users, test_fraction: 0.45, validation_fraction: 0.05, predict: last, seen: keep}
metrics: mrr@5,hr@5,ndcg@5,mrr@20,hr@20,ndcg@20
settings: {dim: 64, length: 9, epochs: 30, patience: 3}
entrants:
  without: {config: ../paper/nextitnet.yaml, block: a, batch_size: 32, dilations: [1, 2, 4], use_context: false}
  added to the input: {config: ../paper/nextitnet.yaml, block: a, batch_size: 32, dilations: [1, 2, 4]}
  multiplied with the output: {config: ../paper/nextitnet.yaml, block: a, batch_size: 32, dilations: [1, 2, 4], fusion: multiply, fusion_at: output}
parts:
  user: {reading: {user: 1, context: "1:category"}}
  rating: {reading: {context: "3:category"}}
