"""Hugging Face's Trainer on ringreduce. It resumes if the folder has a checkpoint.

ringrun -np 2 python examples/distributed/with_trainer.py FOLDER [STEPS]
"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

import ringreduce.torch

ringreduce.torch.init_process_group()  # This is the only line that is ours.

torch.manual_seed(0)
tokens = (torch.randint(32, (256, 1)) + torch.arange(12)) % 32  # Each row counts upwards.
config = LlamaConfig(
    vocab_size=32, hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2
)
model, folder = LlamaForCausalLM(config), Path(sys.argv[1])
arguments = TrainingArguments(
    folder,
    per_device_train_batch_size=32 // dist.get_world_size(),
    max_steps=int(sys.argv[2]) if len(sys.argv) > 2 else 40,
    learning_rate=0.01,
    lr_scheduler_type="constant",
    save_steps=20,
    disable_tqdm=True,
)
data = [{"input_ids": row, "labels": row} for row in tokens]
trainer = Trainer(model, arguments, train_dataset=data)
trainer.train(resume_from_checkpoint=any(folder.glob("checkpoint-*")))

if trainer.is_world_process_zero():
    tokens = tokens.to(model.device)
    print(f"final loss {model(tokens, labels=tokens).loss:.6f}")
