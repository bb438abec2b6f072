"""LoRA adapters as peft saves them: where they are, what they ask for, and their bytes."""
