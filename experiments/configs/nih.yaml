# The shortest config, for all 14 findings of a 4% sample of NIH ChestX-ray14. Pretraining moves the whole network.
# The files are not part of the project: experiments/README.md says what they hold. Point the paths at your own.
task: multilabel
output: ../../runs/nih
private:
  name: nih-sample
  path: ../../../shared/data/cxr/nih_private.parquet
  classes: [Atelectasis, Cardiomegaly, Consolidation, Edema, Effusion, Emphysema, Fibrosis, Hernia,
            Infiltration, Mass, Nodule, Pleural_Thickening, Pneumonia, Pneumothorax]
  input: image
  labels: labels
  unit: patient_id
  num_units: 2000
public:
  nih: {path: ../../../shared/data/cxr/nih_public.parquet, input: image, labels: labels, unit: patient_id, split_by: labels}
privacy: {epsilon: 1, delta: 1e-5}
model: {name: resnet18.a1_in1k, image_size: 128}
