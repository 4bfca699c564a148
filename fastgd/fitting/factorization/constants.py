"""The constants of docs/numerics.md. Variances are in standardized units, where a column's pooled variance is 1."""

# Rank test
ARITHMETIC_NOISE = 1e-14  # per feature, the relative error of a variance that was summed in float64
MIN_VARIANCE = 1e-24  # a smaller class variance counts as 0, even if the class's rounding error is smaller still
SEPARATOR_SCALE = 1e-3  # the scale of a column that is constant within every class, relative to its total deviation
COARSE_ROUNDING = 1e-8  # a column whose rounding error has more variance is down-weighted in the projection onto a span

# Repair
VARIANCE_FLOOR = 0.3  # the maximum variance that is added along a direction
MAX_POOLED_WEIGHT = 0.25  # the weight of the pooled covariance in a class with a sample deficit of 1
# Samples per direction; a class's regularization decreases linearly to 0 at twice this value.
SAMPLES_PER_FEATURE_CUTOFF = 8
LOW_VARIANCE_RATIO = 3  # a class whose median variance is below 1 / this gets a proportionally lower floor
MIN_SEPARATION = 15.0  # in standard deviations, between class means along a perfect separator

# Storage formats, which do not affect results
LOW_RANK_RATIO = 3  # columns per factor row, from which a diagonal plus low-rank precision is cheaper than a triangle
MAX_PADDING_RATIO = 2  # of the maximum to the mean row count; above it, factors are split into blocks, not padded
MIN_BLOCK_ROW_COUNT = 4  # a product with fewer rows is barely faster
