"""The intermediate representation (IR): traced functions as regions of operations.

- `records` has `Program`, `Region`, `Operation` and `Value`.
- `builder` makes regions from jaxprs and from Python functions.
- `rewriting` walks and rewrites a region, and every loop, branch and call inside it. A pass starts there.
- `nest` follows values into and out of inner regions, for a pass that decides by where a value comes from or goes.
- `opened` lays loops and branches open, for the passes that follow a weight into them.
- `control_flow` says how values pass in and out of loops and branches, for the analyses.
- `printer` writes a program as text, and `comparing` tells whether a pass has changed it.
"""
