"""What each `preset` fills in. The names of classes are the publishers' own, and so are public."""

from pathlib import PurePath
from typing import Any


def _names(joined: str) -> tuple[str, ...]:
    return tuple(joined.split("|"))


NIH_FINDINGS = _names(
    "Atelectasis|Cardiomegaly|Effusion|Infiltration|Mass|Nodule|Pneumonia|Pneumothorax|Consolidation|Edema"
    "|Emphysema|Fibrosis|Pleural_Thickening|Hernia"
)
CHEXPERT_FINDINGS = _names(
    "No Finding|Enlarged Cardiomediastinum|Cardiomegaly|Lung Opacity|Lung Lesion|Edema|Consolidation"
    "|Pneumonia|Atelectasis|Pneumothorax|Pleural Effusion|Pleural Other|Fracture|Support Devices"
)
_ORGANS = (
    "bladder|femur-left|femur-right|heart|kidney-left|kidney-right|liver|lung-left|lung-right|pancreas|spleen"
)
# In the order of their numbers in MedMNIST v2 (Yang et al., 2023). Its "pleural" goes by NIH's name here.
_MEDMNIST_CLASSES = {
    "adrenalmnist3d": "normal|hyperplasia",
    "bloodmnist": "basophil|eosinophil|erythroblast|immature granulocytes|lymphocyte|monocyte|neutrophil"
    "|platelet",
    "breastmnist": "malignant|normal, benign",
    "chestmnist": "|".join(NIH_FINDINGS),
    "dermamnist": "actinic keratoses and intraepithelial carcinoma|basal cell carcinoma"
    "|benign keratosis-like lesions|dermatofibroma|melanoma|melanocytic nevi|vascular lesions",
    "fracturemnist3d": "buckle rib fracture|nondisplaced rib fracture|displaced rib fracture",
    "nodulemnist3d": "benign|malignant",
    "octmnist": "choroidal neovascularization|diabetic macular edema|drusen|normal",
    "organamnist": _ORGANS,
    "organcmnist": _ORGANS,
    "organsmnist": _ORGANS,
    "organmnist3d": "liver|kidney-right|kidney-left|femur-right|femur-left|bladder|heart|lung-right|lung-left"
    "|spleen|pancreas",
    "pathmnist": "adipose|background|debris|lymphocytes|mucus|smooth muscle|normal colon mucosa"
    "|cancer-associated stroma|colorectal adenocarcinoma epithelium",
    "pneumoniamnist": "normal|pneumonia",
    "retinamnist": "0|1|2|3|4",
    "synapsemnist3d": "inhibitory synapse|excitatory synapse",
    "tissuemnist": "Collecting Duct, Connecting Tubule|Distal Convoluted Tubule|Glomerular endothelial cells"
    "|Interstitial endothelial cells|Leukocytes|Podocytes|Proximal Tubule Segments|Thick Ascending Limb",
    "vesselmnist3d": "vessel|aneurysm",
}

# A finding that a report does not mention is blank. Taken as unknown, hardly any negatives would be left.
_FROM_REPORTS = {"labels": CHEXPERT_FINDINGS, "blank": "negative"}
PRESET_KEYS: dict[str, dict[str, Any]] = {
    "nih": {"input": "Image Index", "labels": "Finding Labels", "unit": "Patient ID"},
    "chexpert": {"input": "Path", "unit": "patient", **_FROM_REPORTS},
    "mimic_cxr": {"unit": "subject_id", **_FROM_REPORTS},
}


def preset_classes(preset: str, path: str) -> tuple[str, ...]:
    """None for a MedMNIST file that was renamed. `_224` and the like give the size of its images."""
    if preset == "medmnist":
        joined = _MEDMNIST_CLASSES.get(PurePath(path).stem.lower().partition("_")[0])
        return _names(joined) if joined else ()
    return {"nih": NIH_FINDINGS, "chexpert": CHEXPERT_FINDINGS, "mimic_cxr": CHEXPERT_FINDINGS}.get(
        preset, ()
    )
