"""The trainers of transformers and TRL."""
