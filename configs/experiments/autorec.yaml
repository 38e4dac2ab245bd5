# AutoRec: the masked loss against zero-filling, and the model's variants.
data: ml-100k/u.data.gz
splitting: {predict: rating}
settings: {epochs: 200, patience: 4}
entrants:
  biases: {model: popularity}
  MF: {model: mf}
  masked: {config: ../paper/autorec.yaml}
  zero-filled: {config: ../paper/autorec.yaml, zero_weight: 1}
  by user: {config: ../paper/autorec.yaml, rows: user}
  sigmoid output: {config: ../paper/autorec.yaml, activation: sigmoid}
  deep: {config: ../paper/autorec.yaml, blocks: 2}
