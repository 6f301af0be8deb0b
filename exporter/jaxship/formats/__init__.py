"""What we read and write, without TensorFlow: SavedModels, the manifest, records, requests and answers."""

from jaxship.formats.reader import SavedModel
from jaxship.formats.records import Probe
