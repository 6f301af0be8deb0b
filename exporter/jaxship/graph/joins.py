"""Joining small inputs on the host, and parting small outputs there, as `passes.joining` has arranged."""

import itertools
from collections.abc import Sequence

import numpy as np

from jaxship.core import Array
from jaxship.formats.graph import INT, Tensor
from jaxship.graph.requests import Request
from jaxship.passes.joining import Group


def joined(request: Request, group: Group, tensors: Sequence[Tensor]) -> Tensor:
    """The array that a group's inputs cross as. Nothing touches them before the request's shapes have been checked."""
    if len(tensors) == 1:
        return tensors[0]
    host = request.shapes.graph
    dtype = tensors[0].dtype
    uncast = [tensor.before_cast() for tensor in tensors]
    if len({tensor.dtype for tensor in uncast}) == 1 and uncast[0].dtype != dtype:
        return joined(request, group, uncast).cast(dtype)  # One cast serves them all.

    def stacked(parts: Sequence[Tensor]) -> Tensor:
        return host.call("Pack", parts, dtype, after=request.checks, N=len(parts), T=dtype, axis=group.leading)

    if all(len(spec.dims) == group.leading for spec in group.specs):
        return stacked(tensors)

    flattened = []
    members = zip(tensors, group.specs, group.widths)
    for further_axes, run in itertools.groupby(members, lambda member: len(member[1].dims) - group.leading):
        if further_axes == 0:
            flattened.append(stacked([tensor for tensor, _, _ in run]))
            continue
        for tensor, spec, width in run:
            if further_axes > 1:
                leading = map(request.size, spec.dims[: group.leading])
                tensor = tensor.reshape(*leading, width, after=request.checks)
            flattened.append(tensor)
    operands = [*flattened, np.int32(group.leading)]
    return host.call("ConcatV2", operands, dtype, after=request.checks, N=len(flattened), T=dtype)


def joined_constants(group: Group, arrays: Sequence[Array]) -> Array:
    """The same for values of fixed shapes."""
    if len(arrays) == 1:
        return arrays[0]
    return np.concatenate([array.ravel() for array in arrays])


def parted(request: Request, group: Group, tensor: Tensor) -> list[Tensor]:
    """A group's outputs, from the trimmed array that they crossed as."""
    count = len(group.places)
    if count == 1:
        return [tensor]
    host = request.shapes.graph
    types = [tensor.dtype] * count
    if all(len(spec.dims) == group.leading for spec in group.specs):
        return host.calls("Unpack", [tensor], types, T=tensor.dtype, num=count, axis=group.leading)

    operands = [tensor, group.widths, np.int32(group.leading)]
    parts = host.calls("SplitV", operands, types, T=tensor.dtype, Tlen=INT, num_split=count)
    outputs = []
    for part, spec in zip(parts, group.specs):
        has_its_shape = len(spec.dims) == group.leading + 1
        outputs.append(part if has_its_shape else part.reshape(*map(request.size, spec.dims)))
    return outputs
