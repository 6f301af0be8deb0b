"""The formats of tokenizers, and the libraries that own them. `formats.tokenizer_files` opens one."""
