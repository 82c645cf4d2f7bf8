# One run of mixmin. Paths start from this file's folder. `mixmin run --help` explains every key.

task: binary                  # binary, multiclass, multilabel, regression or survival
modality: table
output: runs/first            # release/ in it is safe to publish; private/ is not

private:
  name: my-hospital           # how the ledger knows this data set; keep it when the file moves or is corrected
  path: $path
  labels: $labels    # the column to predict
  classes: [$classes]    # a 0/1 column's own name, or the values that it holds; leave it out for regression
  $unit    # the guarantee protects all rows with one value of this column
  # decimal: ","              # if numbers are written as 37,5
  # dictionary: codebook.csv  # REDCap's, or a plain table of kinds, ranges and categories
  # The inputs. Take out names, ids and whatever is not known when you predict. Their names are enough: the
  # public sets, or a small part of the budget, tell what each holds. Give codes that look like numbers
  # `{kind: category}`. You may also declare `{categories: [MICU, SICU]}` or `{range: [0, 100]}`.
  columns:
$columns

# public:                     # other sites' rows, which need no protection
#   others:
#     path: public.csv
#     split_by: site          # each site is a source, and is weighted by how well it suits your rows
#     aliases: {heart_rate: HR}     # from its names to yours

privacy:
  epsilon: 1
  delta: 1e-5                 # well below 1 / the number of units
  # lifetime_epsilon: 3       # refuse any run that would take this data set past this total
