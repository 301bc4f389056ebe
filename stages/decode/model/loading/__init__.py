"""From a checkpoint's files to transformers' definition of the model, with its large matrices still unread."""
