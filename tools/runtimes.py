"""Fetch every target's TensorFlow ahead of its first use: python -m tools.runtimes"""

from jaxship.runtime import install
from jaxship_versions.targets import all_targets
from tools import plain_errors

if __name__ == "__main__":
    with plain_errors():
        for target in all_targets():
            install.libraries(target.release)
