"""Predicting labels from inputs. Everything here serves every modality and every objective with labels."""
