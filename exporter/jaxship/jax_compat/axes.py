"""What each of JAX's primitives does with the axes of its operands."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from jax import lax

from jaxship.core.dims import Size
from jaxship.jax_compat import jaxprs
from jaxship.jax_compat.jaxprs import Aval

AxisMap: TypeAlias = Sequence[int | None]
"""For each axis of an operand, the results' axis that it is mapped to. None if the primitive works along it."""
Shape: TypeAlias = Sequence[Size]
Params: TypeAlias = Mapping[str, Any]
Verb: TypeAlias = Literal[
    "used", "indexed", "joined", "reversed", "sorted", "scanned", "reduced", "contracted", "convolved"
]
DimensionNumbers: TypeAlias = lax.GatherDimensionNumbers | lax.ScatterDimensionNumbers
_Maps: TypeAlias = Callable[[Params, Sequence[Shape], Shape], list[AxisMap]]
_Axes: TypeAlias = Callable[[Params, int], Collection[int]]
"""Gives the axes that a primitive works along, from its parameters and an operand's rank."""


class Rule(NamedTuple):
    """What one primitive does with axes."""

    verb: Verb
    """What happens to an axis that is not mapped, in the words of a message."""
    maps: _Maps
    """Gives a map for each operand, from the parameters, the operands' shapes and the first result's shape."""


_ELEMENTWISE = """abs acos acosh acospi add add_any and asin asinh asinpi atan atan2 atan2pi atanh atanpi bessel_i0e
    bessel_i1e cbrt ceil clamp clz complex conj convert_element_type copy cos cosh cospi digamma div eq eq_to erf
    erf_inv erfc exp exp2 exp2m1 expm1 floor fma fmuladd ge gt igamma igamma_grad_a igammac imag integer_pow is_finite
    le le_to lgamma log log1p log2 log2p1 logistic lt lt_to max min mul mulhi name ne neg nextafter not one_minus_square
    or polygamma polynomial population_count pow random_fold_in random_seed real reduce_precision
    regularized_incomplete_beta rem reshard round rsqrt select_n sharding_constraint shift_left shift_right_arithmetic
    shift_right_logical sign sin sinh sinpi sqrt square stage stop_gradient sub tan tanh tanpi threefry2x32 xor zeta"""
ELEMENTWISE = frozenset(_ELEMENTWISE.split())
IDENTITIES = ("optimization_barrier", "device_put")
"""Each result is the operand in its place."""
SHAPE_PARAMS = ("shape", "new_sizes", "limit_indices", "slice_sizes", "length")
"""These only restate the shape of a result."""
SCATTERS = ("scatter", "scatter-add", "scatter-sub", "scatter-mul", "scatter-min", "scatter-max")

_USE_A_GENERATOR = ("random_seed", "random_bits", "random_split", "random_fold_in", "random_gamma")
# These give each key of an array its own numbers. `rbg` draws for the whole array from the first key.
_PER_KEY_GENERATORS = ("threefry2x32", "threefry4x32", "philox2x32", "philox4x32")


def _kept(rank: int, along: Collection[int]) -> AxisMap:
    """Every axis stays in its place, and those in `along` are worked along."""
    return [None if axis in along else axis for axis in range(rank)]


def _dropped(rank: int, along: Collection[int]) -> AxisMap:
    """The axes in `along` are removed, and the others close up."""
    remaining = _other_axes(rank, along)
    return _as_map(rank, {axis: place for place, axis in enumerate(remaining)})


def _other_axes(rank: int, axes: Collection[int]) -> list[int]:
    return [axis for axis in range(rank) if axis not in axes]


def _as_map(rank: int, places: Mapping[int, int]) -> AxisMap:
    return [places.get(axis) for axis in range(rank)]


def _along(axes: _Axes) -> _Maps:
    """The maps of a primitive that works along some axes, and keeps them."""
    return lambda params, shapes, _: [_kept(len(shape), axes(params, len(shape))) for shape in shapes]


def _removing(axes: _Axes) -> _Maps:
    """The maps of a primitive that works along some axes, and removes them."""
    return lambda params, shapes, _: [_dropped(len(shape), axes(params, len(shape))) for shape in shapes]


def _axis_in(key: str) -> _Axes:
    """The one axis that a parameter names."""
    return lambda params, _: [params[key]]


def _axes_in(key: str) -> _Axes:
    """The axes that a parameter lists."""
    return lambda params, _: params[key]


def _last_axes(count: int) -> _Axes:
    return lambda _, rank: range(rank - count, rank)


def _all_but_the_first_axis(_: Params, rank: int) -> Collection[int]:
    return range(1, rank)


def _tiled_axes(params: Params, _: int) -> Collection[int]:
    return [axis for axis, count in enumerate(params["reps"]) if count != 1]


def _padded_axes(params: Params, _: int) -> Collection[int]:
    return [axis for axis, amounts in enumerate(params["padding_config"]) if tuple(amounts) != (0, 0, 0)]


def _shifted_axes(params: Params, _: int) -> Collection[int]:
    """The axes along which a slice does not start at 0."""
    return [axis for axis, start in enumerate(params["start_indices"]) if start != 0]


def _ranked_axis(params: Params, rank: int) -> Collection[int]:
    return [params["reduction_dimension"] % rank]


def _transformed_axes(params: Params, rank: int) -> Collection[int]:
    return range(rank - len(params["fft_lengths"]), rank)


def _windowed_axes(params: Params, rank: int) -> Collection[int]:
    """The axes along which a window does more than to take each element as it is."""
    dilations = params.get("base_dilation") or [1] * rank
    settings = zip(params["window_dimensions"], params["window_strides"], dilations, params["padding"])
    axes = []
    for axis, (size, stride, dilation, padding) in enumerate(settings):
        if (size, stride, dilation) != (1, 1, 1) or tuple(padding) != (0, 0):
            axes.append(axis)
    return axes


def _leading(_: Params, shapes: Sequence[Shape], result: Shape) -> list[AxisMap]:
    """Axes are added or removed at the end, or none is."""
    return [_kept(len(shape), range(len(result), len(shape))) for shape in shapes]


def _broadcast(params: Params, _shapes: Sequence[Shape], _result: Shape) -> list[AxisMap]:
    return [params["broadcast_dimensions"]]


def _transpose(params: Params, _shapes: Sequence[Shape], _result: Shape) -> list[AxisMap]:
    return [np.argsort(params["permutation"]).tolist()]


def _stack(params: Params, shapes: Sequence[Shape], _: Shape) -> list[AxisMap]:
    """The operands' axes make room for a new one."""
    return [_other_axes(len(shape) + 1, [params["axis"]]) for shape in shapes]


def _dynamic_slice(_: Params, shapes: Sequence[Shape], result: Shape) -> list[AxisMap]:
    """A dynamic slice, or its update, passes on the axes that it covers whole."""
    has_an_update = len(shapes) == len(result) + 2  # Besides the operand, and an index for each axis.
    window = shapes[1] if has_an_update else result
    partly_covered = [axis for axis, size in enumerate(shapes[0]) if size != window[axis]]
    return [_kept(len(shape), partly_covered) for shape in shapes]


def _before_the_matrix(_: Params, shapes: Sequence[Shape], result: Shape) -> list[AxisMap]:
    """The operands are matrices and vectors, behind the same batch dimensions."""
    return [_kept(len(shape), range(len(result) - 2, len(shape))) for shape in shapes]


def _dot(params: Params, shapes: Sequence[Shape], _: Shape) -> list[AxisMap]:
    """The result has the batch axes, then the free axes of the left operand, then those of the right."""
    contracted, batch = params["dimension_numbers"]
    next_place = len(batch[0])
    maps = []
    for shape, own_contracted, own_batch in zip(shapes, contracted, batch):
        places = {axis: place for place, axis in enumerate(own_batch)}
        for axis in _other_axes(len(shape), [*own_contracted, *own_batch]):
            places[axis] = next_place
            next_place += 1
        maps.append(_as_map(len(shape), places))
    return maps


def _convolution(params: Params, _shapes: Sequence[Shape], _result: Shape) -> list[AxisMap]:
    """Only the image's batch axis is mapped, and not if it is split into groups."""
    image, _kernel, result = params["dimension_numbers"]
    places = {}
    if params["batch_group_count"] == 1:
        places[image[0]] = result[0]
    return [_as_map(len(image), places), _as_map(len(image), {})]


def _gather(params: Params, shapes: Sequence[Shape], result: Shape) -> list[AxisMap]:
    """The operand passes on its batch axes and those that a slice covers whole, and the indices all but their last."""
    numbers = params["dimension_numbers"]
    operand, _indices = shapes
    index_places = _other_axes(len(result), numbers.offset_dims)
    sliced = _other_axes(len(operand), [*numbers.collapsed_slice_dims, *numbers.operand_batching_dims])
    places = {}
    for axis, place in zip(sliced, numbers.offset_dims):
        if params["slice_sizes"][axis] == operand[axis]:
            places[axis] = place
    for axis, index_axis in zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims):
        places[axis] = index_places[index_axis]
    return [_as_map(len(operand), places), [*index_places, None]]


def _scatter(params: Params, shapes: Sequence[Shape], _: Shape) -> list[AxisMap]:
    """The batch axes are mapped, and those that an update covers whole."""
    numbers = params["dimension_numbers"]
    operand, indices, updates = shapes
    index_places = dict(zip(numbers.scatter_indices_batching_dims, numbers.operand_batching_dims))
    sliced = _other_axes(len(operand), [*numbers.inserted_window_dims, *numbers.operand_batching_dims])
    update_places = {}
    for update_axis, axis in zip(numbers.update_window_dims, sliced):
        if updates[update_axis] == operand[axis]:
            update_places[update_axis] = axis
    scattered = _other_axes(len(updates), numbers.update_window_dims)
    for index_axis, axis in index_places.items():
        update_places[scattered[index_axis]] = axis
    operand_places = {axis: axis for axis in update_places.values()}
    return [
        _as_map(len(operand), operand_places),
        _as_map(len(indices), index_places),
        _as_map(len(updates), update_places),
    ]


def _each(names: str, rule: Rule) -> dict[str, Rule]:
    """One rule for several primitives, whose names are parted by spaces."""
    return dict.fromkeys(names.split(), rule)


RULES: dict[str, Rule] = {
    **_each(_ELEMENTWISE, Rule("used", _leading)),
    **_each("bitcast_convert_type random_wrap random_unwrap random_bits random_split", Rule("used", _leading)),
    **_each("random_clone random_gamma random_gamma_grad threefry4x32 philox2x32 philox4x32", Rule("used", _leading)),
    "broadcast_in_dim": Rule("used", _broadcast),
    "transpose": Rule("used", _transpose),
    "squeeze": Rule("used", _removing(_axes_in("dimensions"))),
    "stack": Rule("used", _stack),
    "unstack": Rule("indexed", _removing(_axis_in("axis"))),
    "split": Rule("indexed", _along(_axis_in("axis"))),
    "concatenate": Rule("joined", _along(_axis_in("dimension"))),
    "tile": Rule("joined", _along(_tiled_axes)),
    "pad": Rule("joined", _along(_padded_axes)),
    "slice": Rule("indexed", _along(_shifted_axes)),
    **_each("dynamic_slice dynamic_update_slice", Rule("indexed", _dynamic_slice)),
    "gather": Rule("indexed", _gather),
    **dict.fromkeys(SCATTERS, Rule("indexed", _scatter)),
    "rev": Rule("reversed", _along(_axes_in("dimensions"))),
    "sort": Rule("sorted", _along(_axis_in("dimension"))),
    "top_k": Rule("sorted", _along(_axis_in("axis"))),
    "approx_top_k": Rule("sorted", _along(_ranked_axis)),
    **_each("cumsum cumprod cummax cummin cumlogsumexp", Rule("scanned", _along(_axis_in("axis")))),
    **_each(
        "reduce_sum reduce_prod reduce_max reduce_min reduce_and reduce_or reduce_xor argmax argmin",
        Rule("reduced", _removing(_axes_in("axes"))),
    ),
    "reduce": Rule("reduced", _removing(_axes_in("dimensions"))),
    **_each(
        "reduce_window reduce_window_sum reduce_window_max reduce_window_min", Rule("reduced", _along(_windowed_axes))
    ),
    **_each("select_and_scatter_add select_and_gather_add", Rule("reduced", _along(_windowed_axes))),
    "dot_general": Rule("contracted", _dot),
    "conv_general_dilated": Rule("convolved", _convolution),
    "cudnn_attention": Rule("contracted", _along(_all_but_the_first_axis)),
    "fft": Rule("convolved", _along(_transformed_axes)),
    **_each(
        "cholesky eig eigh svd qr lu geqrf hessenberg schur triangular_solve tridiagonal",
        Rule("contracted", _along(_last_axes(2))),
    ),
    **_each("householder_product ormqr tridiagonal_solve symmetric_product", Rule("contracted", _before_the_matrix)),
    "lu_pivots_to_permutation": Rule("indexed", _along(_last_axes(1))),
}
"""The rule of each primitive that has one, by its name."""


def verb(primitive: str) -> str:
    """What a primitive does to an axis that it does not map: the axis is "reduced", "indexed", ..."""
    if primitive in RULES and RULES[primitive].verb != "used":
        return RULES[primitive].verb
    if primitive == "dim_as_value":
        return "used as a number"
    return f"used by {primitive}"


def axis_maps(primitive: str, params: Params, operands: Sequence[Aval], result: Shape) -> list[AxisMap] | None:
    """For each operand, where its axes go in the first result. None if that is not known."""
    if primitive not in RULES:
        return None
    if draws_for_the_whole_array(primitive, params, operands):
        return None
    shapes = [getattr(aval, "shape", ()) for aval in operands]
    return RULES[primitive].maps(params, shapes, result)


def draws_for_the_whole_array(primitive: str, params: Params, operands: Sequence[Aval]) -> bool:
    """Whether a primitive uses a generator under which one key's numbers depend on the keys beside it."""
    if primitive not in _USE_A_GENERATOR:
        return False
    generator = params["impl"] if primitive == "random_seed" else jaxprs.key_implementation(operands[0].dtype)
    return generator.name not in _PER_KEY_GENERATORS


def indexed_axes(numbers: DimensionNumbers) -> Sequence[int]:
    """For each component of a gather's or a scatter's index vectors, the operand's axis that it indexes."""
    if isinstance(numbers, lax.GatherDimensionNumbers):
        return tuple(numbers.start_index_map)
    return tuple(numbers.scatter_dims_to_operand_dims)


def with_batching_axis(numbers: DimensionNumbers, operand_axis: int, indices_axis: int) -> DimensionNumbers | None:
    """The same gather or scatter, with an axis of the operand mapped along with one of the indices.

    None if a window lies along that axis.
    """
    if isinstance(numbers, lax.GatherDimensionNumbers):
        dropped = "collapsed_slice_dims"
        batching = "start_indices_batching_dims"
    else:
        dropped = "inserted_window_dims"
        batching = "scatter_indices_batching_dims"
    if operand_axis not in getattr(numbers, dropped) or indices_axis in getattr(numbers, batching):
        return None
    changes = {
        dropped: tuple(axis for axis in getattr(numbers, dropped) if axis != operand_axis),
        batching: (*getattr(numbers, batching), indices_axis),
        "operand_batching_dims": (*numbers.operand_batching_dims, operand_axis),
    }
    return numbers._replace(**changes)
