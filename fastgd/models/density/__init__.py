"""A Gaussian mixture for unlabeled rows. EM itself is in `fastgd.models.mixture`.

`rows` reads host and Dask arrays, with `missing` for NaN and `sample` for a bounded subset. `fitting` runs the
`restarts`, or the `selection` of the component count with its corrections `smoothing` and `grouping`. `streaming` adds
a batch, and `model` builds the prediction queries.
"""
