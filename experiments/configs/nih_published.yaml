# DP-MixMin's recipe (Chen et al., arXiv:2610.06636), as far as it is known: trained proxies, plain clipped
# DP-SGD for the weights, a backbone for each finding, and privacy for each image. The models, the step counts
# and the weights' share are our guesses.
# NOT RUN AT THIS SCALE: it is tested on a miniature copy of both layouts. It needs a GPU.
task: binary
output: ../../runs/nih_published
private:
  name: nih-chestxray14-by-image
  path: ../../data/ChestXray-NIHCC
  preset: nih
  classes: [Cardiomegaly]               # each further finding is another run, and another ε
  unit: Image Index                     # a patient with many images has a far weaker guarantee
  num_units: 86000
  test: {where: {split: test}}
public:
  chexpert:
    path: ../../data/CheXpert-v1.0-small
    preset: chexpert
    where: {view: [PA, AP]}
    split_by: labels
privacy: {epsilon: 1, delta: 1e-5, composition: parallel}
split: {weights: 0.2}
mixture: {method: learned, prior: uniform, rule: published}
model: {name: resnet50.a1_in1k, image_size: 224, readout: last}
proxies: {kind: network, steps: 10000, args: {width: 32}}
pretrain: {head_steps: 0, steps: 10000, batch_size: 64, augmentation: jitter}
finetune: {method: full, steps: 200, sample_rate: 0.05}
compute: {physical_batch_size: 64}
