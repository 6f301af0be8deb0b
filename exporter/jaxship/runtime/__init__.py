"""Child processes, and a real TensorFlow in one."""
