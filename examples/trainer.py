"""Finetune a text classifier with DP for each user.

    python examples/trainer.py distilbert/distilbert-base-uncased reviews.parquet reviews-model

The Parquet file has the columns `text`, `label` (0 or 1) and `user`.
"""

import sys

from datasets import Dataset
from transformers import AutoModelForSequenceClassification, AutoTokenizer, TrainingArguments

import mixmin

start, file, output = sys.argv[1:]
tokenizer = AutoTokenizer.from_pretrained(start)
reviews = Dataset.from_parquet(file).map(lambda row: tokenizer(row["text"], truncation=True, max_length=128))

trainer = mixmin.PrivateTrainer(
    AutoModelForSequenceClassification.from_pretrained(start, num_labels=2),
    TrainingArguments(f"{output}-checkpoints", num_train_epochs=3, learning_rate=5e-4, logging_steps=10),
    train_dataset=reviews,
    processing_class=tokenizer,
    units="user",
    epsilon=3,
    delta=1e-5,
    sample_rate=0.1,
    name="example reviews",
)
trainer.train()
trainer.save_model(output)  # Safe to publish: the model, the tokenizer, privacy.json and lineage.json.
