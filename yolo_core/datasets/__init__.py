"""Dataset readers, label validation and split selection, without torch."""
