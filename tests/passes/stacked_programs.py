"""Random programs that take layers from stacks of weights, in the many ways that people write that."""

import math
import random

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxship

HEADS = 2
ON_ONE_DEVICE = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:1], "data"), jax.P())


class RandomModel:
    """One or two signatures over the same stacks. Every choice is made before anything is traced."""

    def __init__(self, seed, width):
        self.random = random.Random(seed)
        self.values = np.random.default_rng(seed)
        self.width = width
        self.story = []
        """The choices that were made, to be shown if it fails."""
        self.params = {}
        self._closed_over = {}
        self._stacks = []
        self.functions = {name: self._function() for name in ["serving_default", "other"][: self.pick(1, 1, 2)]}
        self.inputs = {"x": f"f32[{self.pick('b,s', 'b,2', '3,2')},{width}]", "n": "i32[]"}
        self.request = {"x": self.values.normal(size=(3, 2, width)).astype(np.float32), "n": np.int32(self.pick(1, 2))}

    def pick(self, *choices):
        choice = self.random.choice(choices)
        self.story.append(getattr(choice, "__name__", choice))
        return choice

    def model(self):
        signatures = {name: jaxship.Signature(fn, self.inputs) for name, fn in self.functions.items()}
        main = signatures.pop("serving_default")
        return jaxship.Model(main.fn, self.params, self.inputs, signatures=signatures)

    def answer(self, name):
        return jax.jit(self.functions[name])(self.params, **self.request)

    def _function(self):
        stages = [self._stage() for _ in range(self.pick(1, 1, 2))]

        def function(params, x, n):
            kept = []
            for stage in stages:
                x, more = stage(params, x, n)
                kept += jax.tree.leaves(more)
            return [x + n, *kept]

        return function

    def _stage(self):
        """A loop over a stack, which may be one that an earlier loop took."""
        if not self._stacks or self.pick("new", "new", "shared") == "new":
            self._stacks.append(self._stack())
        stack, layer = self.random.choice(self._stacks)
        loop = self._loop(self._wrapped(layer))
        around = self.pick(*[plainly] * 5, in_a_while, in_a_branch, in_a_scan, mapped, differentiated, also_whole)
        return lambda params, x, n: around(lambda x: loop(stack(params), x, n), x, n, stack(params))

    def _stack(self):
        """A function that gives the stacks from the parameters, and the layer that takes a row of them."""
        count = self.pick(1, 2, 4, 4, 6)
        products = [self._product() for _ in range(self.pick(1, 1, 2))]
        getters = [self._stored((count, *shape)) for shape, _ in products] + [self._stored((count, self.width))]

        def layer(x, own):
            *kernels, bias = own
            return jnp.tanh(sum(product(x, kernel) for (_, product), kernel in zip(products, kernels)) + bias)

        return lambda params: [getter(params) for getter in getters], layer

    def _product(self):
        """The shape of a kernel, and a product with it that keeps the shape of its input."""
        sizes = {"i": self.width, "o": self.width, "h": HEADS, "d": self.width // HEADS, "u": 1}
        sizes |= {"g": sizes["d"], "e": HEADS}
        summed, free = self.pick(("i", "o"), ("i", "o"), ("hd", "o"), ("i", "ge"), ("hd", "ge"), ("i", "uo"))
        axes = "".join(self.random.sample(summed + free, len(summed + free)))
        on_the_left = self.pick("right", "right", "left") == "left"
        self.story.append(axes)

        def product(x, kernel):
            split = x.reshape(*x.shape[:2], *(sizes[axis] for axis in summed))
            if on_the_left:
                return jnp.einsum(f"{axes},bs{summed}->bs{free}", kernel, split).reshape(x.shape)
            return jnp.einsum(f"bs{summed},{axes}->bs{free}", split, kernel).reshape(x.shape)

        return tuple(sizes[axis] for axis in axes), product

    def _stored(self, shape):
        """Add a weight, and return a function that makes a stack of this shape from it."""
        steps = []
        for _ in range(self.pick(0, 0, 1, 1, 2)):
            shape, step = self.pick(sliced, strided, flat, moved, flipped, scaled, layers_transposed)(shape)
            steps.insert(0, step)
        dtype = self.pick("float32", "float32", "float32", "bfloat16", "float16")
        steps.insert(self.random.randint(0, len(steps)), lambda w: w.astype(np.float32))
        name = f"w{len(self.params) + len(self._closed_over)}"
        home = self._closed_over if self.pick(*["given"] * 5, "closed over") == "closed over" else self.params
        home[name] = jnp.asarray(self.values.normal(size=shape) / math.sqrt(2 * self.width), dtype)

        def getter(params):
            stack = (params | self._closed_over)[name]
            for step in steps:
                stack = step(stack)
            return stack

        return getter

    def _wrapped(self, layer):
        return self.pick(*[bare] * 4, jax.jit, jax.checkpoint, with_a_rule, skipping, repeated, sharded)(layer)

    def _loop(self, layer):
        """A function of the stacks, the input and an integer, which gives the result and whatever else it keeps."""
        form = self.pick(scanned, scanned, indexed, indexed, counted, taken, in_blocks, in_blocks, in_parts, chosen)
        return form(layer, self.pick)


# How a stack of some shape is stored: the shape of the weight, and what makes the stack from it.


def sliced(shape):
    return (shape[0] + 2, *shape[1:]), lambda w: w[1:-1]


def strided(shape):
    return (2 * shape[0], *shape[1:]), lambda w: w[::2]


def flat(shape):
    return (math.prod(shape),), lambda w: w.reshape(shape)


def moved(shape):
    return (*shape[1:], shape[0]), lambda w: jnp.moveaxis(w, -1, 0)


def flipped(shape):
    return shape, lambda w: w[::-1]


def scaled(shape):
    return shape, lambda w: w * 0.5


def layers_transposed(shape):
    return (shape[0], *shape[:0:-1]), lambda w: w.transpose(0, *range(w.ndim - 1, 0, -1))


# What a layer is wrapped in.


def bare(layer):
    return layer


def with_a_rule(layer):
    wrapped = jax.custom_jvp(layer)
    wrapped.defjvp(lambda primals, tangents: jax.jvp(layer, primals, tangents))
    return wrapped


def skipping(layer):
    return lambda x, own: lax.cond(own[-1][0] > 0, lambda: layer(x, own), lambda: -x)


def repeated(layer):
    return lambda x, own: lax.fori_loop(0, 2, lambda _, x: layer(x, own), x)


def sharded(layer):
    return lambda x, own: layer(*lax.with_sharding_constraint((x, own), ON_ONE_DEVICE))


# How a loop goes through the layers.


def at(stacks, index):
    return [stack[index] for stack in stacks]


def scanned(layer, pick):
    options = {"reverse": pick(False, True), "unroll": pick(1, 1, 2)}
    keep = pick(nothing, nothing, the_mean, the_layer, a_constant)
    return lambda stacks, x, n: lax.scan(lambda x, own: (layer(x, own), keep(x, own)), x, stacks, **options)


def nothing(x, own):
    return None


def the_mean(x, own):
    return x.mean(-1)


def the_layer(x, own):
    return own[0]


def a_constant(x, own):
    return 1.5, np.int8(3)


def indexed(layer, pick):
    first = pick(0, 0, 1)
    beyond = pick(0, 0, 0, -1, 1)
    factor, offset = pick((1, 0), (1, 0), (-1, -1), (1, -1), (1, 1), (2, 0), (0, 1), (-1, 3))

    def loop(stacks, x, n):
        last = len(stacks[0]) + beyond
        return lax.fori_loop(first, last, lambda i, x: layer(x, at(stacks, factor * i + offset)), x), None

    return loop


def counted(layer, pick):
    """The index is carried, and may go on from where a scan in the other direction would have it."""
    step = pick(1, -1)
    reverse = pick(False, True)
    dtype = pick(np.int32, np.int8, np.uint8)

    def loop(stacks, x, n):
        def turn(state, _):
            x, index = state
            own = [lax.dynamic_index_in_dim(stack, index, keepdims=False) for stack in stacks]
            return (layer(x, own), index + 1 if step > 0 else index - 1), index

        count = len(stacks[0])
        (x, last), indices = lax.scan(turn, (x, dtype(0 if step > 0 else count - 1)), length=count, reverse=reverse)
        return x, (last, indices)

    return loop


def taken(layer, pick):
    order = pick("up", "down", "rolled", "past the end")
    reverse = pick(False, True)
    mode = pick("clip", "wrap", "fill")

    def loop(stacks, x, n):
        up = np.arange(len(stacks[0]))
        indices = {"up": up, "down": up[::-1], "rolled": np.roll(up, 1), "past the end": up + 1}[order]

        def turn(x, index):
            return layer(x, [jnp.take(stack, index, 0, mode=mode, fill_value=0) for stack in stacks]), None

        return lax.scan(turn, x, indices, reverse=reverse)

    return loop


def in_blocks(layer, pick):
    inner = pick(scanned, scanned, indexed, counted, in_blocks)(layer, pick)
    by_index = pick(False, False, True)
    reverse = pick(False, True)

    def loop(stacks, x, n):
        count = 2 - len(stacks[0]) % 2
        blocks = [stack.reshape(count, -1, *stack.shape[1:]) for stack in stacks]
        if by_index:
            return lax.scan(lambda x, i: inner(at(blocks, i), x, n), x, jnp.arange(count), reverse=reverse)
        return lax.scan(lambda x, block: inner(block, x, n), x, blocks, reverse=reverse)

    return loop


def in_parts(layer, pick):
    """A Python loop takes the first layer, and two other loops the rest, which may overlap."""
    loops = [pick(scanned, indexed)(layer, pick) for _ in range(2)]
    overlap = pick(0, 0, 1)

    def loop(stacks, x, n):
        x = layer(x, at(stacks, 0))
        count = len(stacks[0])
        kept = []
        for own, part in zip(loops, [slice(1, count // 2 + 1), slice(count // 2 + 1 - overlap, count)]):
            if range(count)[part]:
                x, more = own(at(stacks, part), x, n)
                kept.append(more)
        return x, kept

    return loop


def chosen(layer, pick):
    if pick("one", "some") == "one":
        return lambda stacks, x, n: (layer(x, at(stacks, n)), None)
    return lambda stacks, x, n: lax.scan(lambda x, i: (layer(x, at(stacks, n - i)), None), x, jnp.arange(2))


# What the loop is inside of.


def plainly(run, x, n, stacks):
    return run(x)


def in_a_while(run, x, n, stacks):
    return lax.fori_loop(0, n, lambda _, x: run(x)[0], x), None


def in_a_branch(run, x, n, stacks):
    return lax.cond(n > 1, lambda: run(x)[0], lambda: run(-x)[0]), None


def in_a_scan(run, x, n, stacks):
    return lax.scan(lambda x, _: run(x), x, length=2)


def mapped(run, x, n, stacks):
    return jax.vmap(lambda x: run(x)[0])(jnp.stack([x, -x])).mean(0), None


def differentiated(run, x, n, stacks):
    return jax.grad(lambda x: run(x)[0].sum())(x), None


def also_whole(run, x, n, stacks):
    x, kept = run(x)
    return x, (kept, stacks[0])
