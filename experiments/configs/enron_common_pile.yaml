# The published scale for text: Enron's sent mail is private, with a guarantee for each mailbox, sets of the
# Common Pile (Kandpal et al., 2025) are the sources, and the model has the shape of GPT-2 Medium.
# NOT RUN AT THIS SCALE: it is tested on a miniature maildir and local files, and its step counts are untuned.
# It needs several GPUs. Which of the Common Pile's sets the paper used is not known to us.
task: causal_lm
output: ../../runs/enron_common_pile
private:
  name: enron-sent
  path: ../../data/maildir              # from CMU's archive of May 2015
  preset: mail
  unit: mailbox
  num_units: 150
public:                                 # streamed from the Hub, each up to its cap
  caselaw_access_project: {path: common-pile/caselaw_access_project_filtered, max_tokens: 200000000}
  cccc: {path: common-pile/cccc_filtered, max_tokens: 200000000}
  github_archive: {path: common-pile/github_archive_filtered, max_tokens: 200000000}
  news: {path: common-pile/news_filtered, max_tokens: 200000000}
  project_gutenberg: {path: common-pile/project_gutenberg_filtered, max_tokens: 200000000}
  pubmed: {path: common-pile/pubmed_filtered, max_tokens: 200000000}
  regulations: {path: common-pile/regulations_filtered, max_tokens: 200000000}
  stackexchange: {path: common-pile/stackexchange_filtered, max_tokens: 200000000}
  ubuntu_irc: {path: common-pile/ubuntu_irc_filtered, max_tokens: 200000000}
  uk_hansard: {path: common-pile/uk_hansard_filtered, max_tokens: 200000000}
  usgpo: {path: common-pile/usgpo_filtered, max_tokens: 200000000}
  wikimedia: {path: common-pile/wikimedia_filtered, max_tokens: 200000000}
  youtube: {path: common-pile/youtube_filtered, max_tokens: 200000000}
privacy: {epsilon: 1, delta: 1e-5}
mixture: {rule: adaptive}               # the sets are the sources, as published
model: {name: openai-community/gpt2-medium, pretrained: false, max_length: 512}
pretrain: {steps: 20000, batch_size: 64}
finetune: {method: full, steps: 20, sample_rate: 1, max_records_per_unit: 32}
compute: {physical_batch_size: 8}
