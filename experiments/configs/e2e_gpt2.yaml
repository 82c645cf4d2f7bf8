# E2E as Li et al. (arXiv:2110.05679) ran it, who report about 62 BLEU at ε = 3. It needs a GPU.
# `python -m experiments e2e` runs it with adapters and fewer steps.
task: causal_lm
output: ../../runs/e2e_gpt2
private:
  name: e2e
  path: ../../../shared/data/text/e2e/e2e.parquet
  prompt: prompt
  input: completion
  where: {split: [train, test]}
  test: {where: {split: test}}
  num_units: 42000
privacy: {epsilon: 3, delta: 1e-5}
model: {name: openai-community/gpt2, max_length: 160}
# Ten epochs in batches of 1,024.
finetune: {method: full, steps: 410, sample_rate: 0.0244, clip_norm: 0.1, learning_rate: 0.002}
