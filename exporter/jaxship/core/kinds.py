"""Every reason to refuse a model. The docs' table of refusals is generated from this one."""

from typing import Literal, NamedTuple, TypeAlias

Remedy: TypeAlias = Literal["retarget", "add_platform"]
"""What `jaxship retarget` can do about a problem: rewrite and stamp the module, or list another platform."""


class Kind(NamedTuple):
    why: str
    """Follows the subject: "jax.pure_callback calls back into Python..."."""
    fix: str
    remedy: Remedy | None = None


RETARGET = "run jaxship retarget"
NO_REWRITE = "jaxship has no rewrite for it; compute it with other JAX operations, or move it to the client"
"""What stands in for RETARGET once the rewrites have run."""

KINDS = {
    "callback": Kind(
        "calls back into Python, and a served model has no Python",
        "compute it with JAX operations, or move it to the client",
    ),
    "error_callback": Kind(
        "raises its errors through Python, and a served model has no Python",
        "export with EQX_ON_ERROR=nan (or off) in the environment; in Diffrax, Optimistix and Lineax, also "
        "pass throw=False",
    ),
    "checkify": Kind(
        "raises an error at run time, which XLA in TensorFlow cannot do",
        "wrap the function in checkify.checkify and return the error's flag, or use checkify.debug_check",
    ),
    "device_kernel": Kind(
        "cannot be interpreted: only its own device has that operation",
        "use a plain JAX version, or keep the compiled kernel with --disable-check custom_call:NAME",
    ),
    "jaxlib_kernel": Kind("is one of jaxlib's kernels, and TensorFlow has none of them", RETARGET, "retarget"),
    "custom_call": Kind(
        "is not known to be in TensorFlow",
        "use JAX operations; if your server does have it, pass --disable-check custom_call:NAME",
    ),
    "kept_kernel": Kind(
        "is a GPU kernel that this release would load, and then fail to run",
        "name a newer target, or export with --attention portable and no --disable-check, for plain operations",
    ),
    "old_cudnn": Kind(
        "needs cuDNN 9, which that image lacks",
        "export the model again for this target, with --attention fused if your own image has cuDNN 9",
    ),
    "several_devices": Kind(
        "needs several devices, and a served model runs on one",
        "export the JAX function with jaxship, which runs shard_map and pmap on one device",
    ),
    "host_transfer": Kind(
        "exchanges data with a host program, and TF Serving has none", "pass it as an input or an output"
    ),
    "element_type": Kind(
        "is a type that this release cannot compute with", "cast to a wider type, or name a newer target"
    ),
    "too_new": Kind("is newer than this release's StableHLO", "name a newer target, or avoid the operation"),
    "needs_rewrite": Kind("cannot be compiled by this release", RETARGET, "retarget"),
    "integer_product": Kind("fails, crashes or gives wrong answers on a GPU", RETARGET, "retarget"),
    "no_arguments": Kind(
        "needs at least one argument in this release", "give the function an input, or name a newer target"
    ),
    "unchecked_shapes": Kind(
        "cannot check a request's shapes against symbolic dimensions",
        "pin version 7 or higher, or accept unchecked shapes with --disable-check shape_assertions",
    ),
    "version": Kind("is not accepted by this release", RETARGET, "retarget"),
    "bytecode": Kind("cannot be read by this release", RETARGET, "retarget"),
    "batching": Kind("would let one client's deadline fail the others in this release", RETARGET, "retarget"),
    "platform": Kind("is not among the module's platforms", "run jaxship retarget with --platform", "add_platform"),
    "tensorflow_op": Kind("is not in this release", "use older TensorFlow operations, or name a newer target"),
    "tokenizer": Kind(
        "cannot be reproduced exactly in the graph", "tokenize in the client, and export without --tokenizer"
    ),
    "python_op": Kind("calls into Python, and a served model has no Python", "use TensorFlow or JAX operations"),
    "broken_model": Kind("is missing or damaged", "fetch or export the model again"),
}
