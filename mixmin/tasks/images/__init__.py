"""Binary, multiclass and multilabel classification of images and volumes."""
