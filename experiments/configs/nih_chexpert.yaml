# The published scale: all of NIH ChestX-ray14 is private, and CheXpert's 14 labels are the sources.
# NOT RUN AT THIS SCALE: it is tested on a miniature copy of both layouts, and its step counts are untuned.
# It needs a GPU. Point the two paths at the downloads.
task: multilabel
output: ../../runs/nih_chexpert
private:
  name: nih-chestxray14
  path: ../../data/ChestXray-NIHCC      # Data_Entry_2017*.csv, train_val_list.txt, test_list.txt, the images
  preset: nih
  num_units: 28000
  test: {where: {split: test}}          # NIH's own test list
public:
  chexpert:
    path: ../../data/CheXpert-v1.0-small
    preset: chexpert
    where: {view: [PA, AP]}
    aliases: {Pleural Effusion: Effusion}
    split_by: labels
privacy: {epsilon: 1, delta: 1e-5}
model: {name: resnet50.a1_in1k, image_size: 224}
pretrain: {method: full, steps: 10000, batch_size: 64, augmentation: jitter}
finetune: {method: head, steps: 200, sample_rate: 0.25}
compute: {physical_batch_size: 128}
