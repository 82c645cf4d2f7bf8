# All 14 findings of a 4% sample of NIH ChestX-ray14, with a guarantee for each patient.
# The files are not part of the project: docs/results.md says what they hold. Point the paths at your own.
task: multilabel
output: ../../runs/nih
private:
  name: nih-sample
  path: ../../../shared/data/cxr/nih_private.parquet
  input: image
  labels: labels
  classes: [Atelectasis, Cardiomegaly, Consolidation, Edema, Effusion, Emphysema, Fibrosis, Hernia,
            Infiltration, Mass, Nodule, Pleural_Thickening, Pneumonia, Pneumothorax]
  unit: patient_id
  num_units: 2000
public:
  nih:
    path: ../../../shared/data/cxr/nih_public.parquet
    input: image
    labels: labels
    unit: patient_id
    split_by: labels
  kermany:
    path: ../../../shared/data/cxr/kermany.parquet
    input: image
    labels: labels
    unit: patient_id
    split_by: labels
privacy: {epsilon: 1, delta: 1e-5}
split: {weights: 0.2, test: 0.2}
mixture: {method: learned, prior: by_name}
model: {name: resnet18.a1_in1k, pretrained: true, image_size: 128}
proxies: {kind: probe}
pretrain: {method: head, steps: 300}
finetune: {method: head, steps: 50, sample_rate: 0.25}
