"""What every layer shares: dimensions, specs, dtypes, buckets, the model, options, notices and errors."""

from jaxship.core.dtypes import Array, DType
from jaxship.core.names import DEFAULT_SIGNATURE, PathLike, existing
from jaxship.core.notices import Notify
from jaxship.core.sources import Source
from jaxship.core.specs import RequestSpec, TensorSpec
from jaxship_versions.errors import JaxshipError, UsageError, suggest

__version__ = "0.1.0"
