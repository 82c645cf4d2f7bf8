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
  # lifetime_epsilon: 3       # refuse any run that would take this data set past this total

model:                        # or a pretrained model with its tokenizer: {name: distilbert/distilgpt2}
  name: gpt2                  # a transformers architecture
  pretrained: false
  args: {n_embd: 128, n_layer: 2, n_head: 4}
