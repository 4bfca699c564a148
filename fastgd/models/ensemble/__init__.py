"""An ensemble of Gaussian discriminants on different bases of one table.

`fitting` selects and fits the members on a `sample`, one of them on `radial` features. `pooling` weights them, and
`model` is the result.
"""
