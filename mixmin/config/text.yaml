# One run of mixmin. Paths start from this file's folder. `mixmin run --help` explains every key.

task: causal_lm
output: runs/first            # release/ in it is safe to publish; private/ is not

private:
  name: my-company-mail       # how the ledger knows this data set; keep it when the file moves or is corrected
  path: private.jsonl         # a table, a glob, a folder of text files, or a Hub id
  input: text                 # the column with the text
  unit: user_id               # the guarantee protects all documents with one value of this column
  # preset: mail              # for Maildir, mbox or raw messages; unit is then sender or mailbox
  # num_units: 5000           # a rough count that is public already; left out, a noisy one is bought

public:                       # each set is read like the private one
  handbook: {path: handbook.jsonl, input: text}
  forum: {path: forum.jsonl, input: text, max_tokens: 10000000}    # a Hub set is streamed up to this cap

privacy:
  epsilon: 1
  delta: 1e-5                 # well below 1 / the number of units
  composition: sequential     # both stages get all users and share the budget; parallel gives each its own users
  # lifetime_epsilon: 3       # refuse any run that would take this data set past this total

split: {weights: 0.2, test: 0.2}      # the weights' share of the budget, and the test set's share of the users
mixture: {method: learned, clusters: 128}     # whole sets are too coarse; clusters of their chunks are the sources
# mixture: {method: learned, rule: tokens}    # finer still, and better with thousands of users

model:                        # or a pretrained model with its tokenizer: {name: distilbert/distilgpt2}
  name: gpt2                  # a transformers architecture
  pretrained: false
  args: {n_embd: 128, n_layer: 2, n_head: 4}
  vocab_size: 4096            # the tokenizer is trained on the public text alone
  max_length: 64

pretrain: {steps: 1000, batch_size: 32}
finetune: {method: full, steps: 50, sample_rate: 0.1}    # or lora, head; the step size follows from the noise
