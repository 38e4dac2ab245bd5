# Caser: baselines, ablations (user p, horizontal filters h, vertical filters v), window length L and target count T.
data: ml-100k/u.data.gz
splitting: {method: fraction, predict: set, seen: remove}
metrics: map,precision@10,recall@10
settings: {epochs: 50, patience: 5}
parts:
  baselines:
    entrants:
      popularity: {model: popularity}
      BPR: {config: ../paper/bpr.yaml, epochs: 200}
      FMC: {config: ../paper/fmc.yaml}
      FPMC: {config: ../paper/fpmc.yaml}
      Fossil: {config: ../paper/fossil.yaml}
      GRU4Rec: {config: ../paper/gru4rec.yaml, negatives: 256, epochs: 10, patience: 2}
      Caser: {config: ../paper/caser.yaml}
  parts and windows:
    entrants:
      pvh, L 5, T 3: {config: ../paper/caser.yaml}
      p: {config: ../paper/caser.yaml, vertical_filters: 0, horizontal_filters: 0}
      h: {config: ../paper/caser.yaml, use_user: false, vertical_filters: 0}
      v: {config: ../paper/caser.yaml, use_user: false, horizontal_filters: 0}
      vh: {config: ../paper/caser.yaml, use_user: false}
      ph: {config: ../paper/caser.yaml, vertical_filters: 0}
      pv: {config: ../paper/caser.yaml, horizontal_filters: 0}
      L 1, T 3: {config: ../paper/caser.yaml, length: 1, horizon: 3}
      L 9, T 3: {config: ../paper/caser.yaml, length: 9, horizon: 3}
      L 5, T 1: {config: ../paper/caser.yaml, length: 5, horizon: 1}
      L 5, T 2: {config: ../paper/caser.yaml, length: 5, horizon: 2}
