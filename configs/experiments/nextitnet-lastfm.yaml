# The NextItNet paper's datasets, from `jaxrec download lastfm-1k`. Run this on a GPU.
data: lastfm-1k/plays.csv.gz
items: 200000
windows: {last_gap: 2h}
splitting: {method: users, test_fraction: 0.45, validation_fraction: 0.05, predict: last, seen: keep}
metrics: mrr@5,hr@5,ndcg@5,mrr@20,hr@20,ndcg@20
settings: {dim: 64, epochs: 50, patience: 3}
entrants:
  popularity: {model: popularity}
  NextItNet: {config: ../paper/nextitnet.yaml, block: a, batch_size: 32, dilations: [1, 2, 4]}
  GRURec: {config: ../paper/grurec.yaml}
  Caser: {config: ../paper/caser-softmax.yaml}
parts:
  MUSIC_M5: {items: 20000, windows: {length: 5}, settings: {length: 4}}
  MUSIC_L5:
    windows: {length: 5}
    settings: {length: 4}
  MUSIC_L10:
    windows: {length: 10}
    settings: {length: 9}
  MUSIC_L20:
    windows: {length: 20}
    settings: {length: 19}
    entrants:
      NextItNet: {config: ../paper/nextitnet.yaml, block: a, batch_size: 32, dilations: [1, 2, 4, 8, 1, 2, 4, 8]}
  MUSIC_L50:
    windows: {length: 50}
    settings: {length: 49}
    entrants:
      NextItNet: {config: ../paper/nextitnet.yaml, block: a, batch_size: 32, dilations: [1, 2, 4, 8, 1, 2, 4, 8]}
  MUSIC_L100:
    windows: {length: 100}
    settings: {length: 99}
    entrants:
      NextItNet: {config: ../paper/nextitnet.yaml, block: a, batch_size: 32, dilations: [1, 2, 4, 8, 1, 2, 4, 8]}
