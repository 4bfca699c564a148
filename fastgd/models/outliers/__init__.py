"""The outlier detector: one Gaussian, and a threshold on its squared distances.

`sample` keeps a bounded sample of the training rows, `held_out_distances` scores them, and `calibration` turns those
distances into quantiles. `fitting` joins these steps into a `model`, under the settings in `config`.
"""
