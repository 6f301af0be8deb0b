"""The pass that lays loops and branches open, for the passes that follow a weight into them."""

from jaxship.core.options import CompileOptions
from jaxship.ir import opened
from jaxship.ir.records import Program, Region
from jaxship.passes import flattening, folding, indexing, layouts, merging, quantizing, unstacking
from jaxship.passes.base import Context, Pass


def open_control_flow(program: Program, context: Context) -> Program:
    """Open each loop and branch in which weights may be folded, quantized or regrouped. Others keep their jaxprs."""
    options = context.options

    def worthwhile(body: Region) -> bool:
        if quantizing.PASS.applies(options) or unstacking.has_work(body) or merging.has_work(body):
            return True
        if indexing.has_work(body):
            return True
        if flattening.PASS.applies(options) and flattening.has_work(body):
            return True
        return folding.has_work(layouts.laid_out(body, options.settings))

    return program.map(lambda region: opened.opened(region, worthwhile))


def _applies(options: CompileOptions) -> bool:
    return folding.PASS.applies(options) or quantizing.PASS.applies(options)


PASS = Pass(name="open_control_flow", applies=_applies, run=open_control_flow, listed=False)
