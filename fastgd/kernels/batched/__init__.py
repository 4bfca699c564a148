"""Many small models at once, one in each SIMD lane.

Every array is flat and is indexed in whole vectors. A matrix is split into *panels* of `PANEL_SIZE` rows, each stored
column by column; a panel of a triangle holds only the columns up to its last row. Sizes are padded to whole panels
with zeros.

`fitting` is the entry point of a fit, and runs `moments` and then `solver`. `scoring` applies the result.
"""
