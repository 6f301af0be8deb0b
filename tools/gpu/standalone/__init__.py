"""The program that a bundle carries. It needs Python, NumPy and TensorFlow's C++ libraries, and nothing else."""
