"""The lattice for other people's models, which are named arrays of any type.

`endpoints.py` holds the two ends of the protocol. A download is a delta between two rounded models
(`rounded.py`, with steps from `rounding.py`), and an upload is the change that a client made to
the model that it received (`updates.py`, with steps from `averaging.py` and `masks.py`).
`pair.py` is the public face of both ends.
"""
