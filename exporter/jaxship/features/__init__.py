"""A ranker's features, as TensorFlow ops: vocabularies and hashes, `tf.Example`s, and keys that pass through."""
