"""What a checkpoint is and needs, known without torch: its files, config, splits and sizes."""
