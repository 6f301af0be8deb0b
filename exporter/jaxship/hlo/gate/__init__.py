"""One gate judges every module, for `export`, `check` and `retarget` alike. It rewrites nothing."""
