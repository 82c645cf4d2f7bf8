# LoRA on a pretrained GPT-2 for Enron's mail, with a guarantee for all that one sender wrote.
# It is sized to try on a CPU, too small to learn much. For use, raise the steps, the sample rate and max_length.
task: causal_lm
output: ../../runs/enron_lora
private:
  name: enron-sample
  path: ../../../shared/data/text/enron.parquet
  input: text
  unit: user_id
  num_units: 7000
public:
  fed_speeches: {path: ../../../shared/data/text/public/fed_speeches.jsonl.gz, max_tokens: 100000}
  gsa_18f: {path: ../../../shared/data/text/public/gsa_18f.jsonl.gz, max_tokens: 100000}
  stackexchange: {path: ../../../shared/data/text/public/stackexchange.jsonl.gz, max_tokens: 100000}
  ubuntu_irc: {path: ../../../shared/data/text/public/ubuntu_irc.jsonl.gz, max_tokens: 100000}
privacy: {epsilon: 1, delta: 1e-5}
model: {name: distilbert/distilgpt2, max_length: 16}
pretrain: {steps: 5, batch_size: 8}
finetune: {method: lora, lora_rank: 4, steps: 4, sample_rate: 0.01, max_records_per_unit: 1}
compute: {physical_batch_size: 16}
