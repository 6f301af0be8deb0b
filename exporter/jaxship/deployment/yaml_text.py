"""YAML in which every string is still a string when Go's parsers, in kubectl and Compose, have read it."""

import json
import re
from typing import Any

import yaml

# PyYAML quotes only what it would itself misread. Go's parsers also take 1e3 and 0o7 for numbers, and y and n for
# truth values. None of them takes a word of two characters or more for anything that PyYAML does not.
_WORD = re.compile(r"[A-Za-z/][\w./-]+", re.ASCII)


class _Dumper(yaml.SafeDumper):
    """Quotes every string but a word, and writes a script as a block."""

    def represent_str(self, data: str) -> yaml.ScalarNode:
        style = None
        if "\n" in data:
            style = "|"
        elif not _WORD.fullmatch(data):
            style = '"'
        return self.represent_scalar("tag:yaml.org,2002:str", data, style)


_Dumper.add_representer(str, _Dumper.represent_str)


def dump(*documents: dict[str, Any]) -> str:
    """The text of some YAML documents."""
    # Through JSON, so that shared values are written out and not aliased.
    unshared = json.loads(json.dumps(documents))
    return yaml.dump_all(unshared, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1000)
