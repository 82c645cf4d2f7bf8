# A small language model for Enron's mail, with a guarantee for all that one sender wrote.
# The files are not part of the project: experiments/README.md says what they hold. Point the paths at your own.
task: causal_lm
output: ../../runs/enron
private:
  name: enron-sample
  path: ../../../shared/data/text/enron.parquet
  input: text
  unit: user_id
  num_units: 7000
public:
  arxiv_abstracts: {path: ../../../shared/data/text/public/arxiv_abstracts.jsonl.gz}
  fed_speeches: {path: ../../../shared/data/text/public/fed_speeches.jsonl.gz}
  gsa_18f: {path: ../../../shared/data/text/public/gsa_18f.jsonl.gz}
  novels: {path: ../../../shared/data/text/public/novels.jsonl.gz}
  python_peps: {path: ../../../shared/data/text/public/python_peps.jsonl.gz}
  stackexchange: {path: ../../../shared/data/text/public/stackexchange.jsonl.gz}
  state_of_the_union: {path: ../../../shared/data/text/public/state_of_the_union.jsonl.gz}
  supreme_court: {path: ../../../shared/data/text/public/supreme_court.jsonl.gz}
  ubuntu_irc: {path: ../../../shared/data/text/public/ubuntu_irc.jsonl.gz}
  wikipedia: {path: ../../../shared/data/text/public/wikipedia.jsonl.gz}
privacy: {epsilon: 1, delta: 1e-5}
model:
  name: llama
  pretrained: false
  args: {hidden_size: 64, intermediate_size: 128, num_hidden_layers: 2, num_attention_heads: 2,
         tie_word_embeddings: true}
  vocab_size: 2048
  max_length: 64
pretrain: {batch_size: 16}
finetune: {steps: 30, sample_rate: 0.05, max_records_per_unit: 2}
