# One run of mixmin. Paths start from this file's folder. `mixmin run --help` explains every key.

task: multilabel              # binary, multiclass, multilabel or regression
output: runs/first            # release/ in it is safe to publish; private/ is not

private:
  name: my-hospital           # how the ledger knows this data set; keep it when the file moves or is corrected
  path: private.csv           # a table, a glob, a folder for each class, or a Hub id
  input: image                # the column with the image, or with its file name
  labels: labels              # one column of names joined by |, or a list of 0/1 columns
  classes: [Cardiomegaly, Effusion]   # declared here, since reading them off the data would leak
  unit: patient_id            # the guarantee protects all records with one value of this column
                              # without ids, write `unit: null`, which protects each image
  # num_units: 2000           # a rough count that is public already; left out, a noisy one is charged

public:                       # each set is read like the private one; leave this out if you have none
  other_hospital:
    path: public.csv
    input: image
    labels: labels
    split_by: labels          # each label is a source that may stand in for any class

privacy:
  epsilon: 1
  delta: 1e-5                 # well below 1 / the number of units
  # lifetime_epsilon: 3       # refuse any run that would take this data set past this total

# A timm or transformers model, or a released model's folder. This one knows words, and starts from your classes'
# names. With labelled public images of your own kind, resnet18.a1_in1k is much quicker on a CPU.
model: {name: google/siglip-base-patch16-224, image_size: 160}
