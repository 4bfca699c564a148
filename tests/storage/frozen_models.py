"""The fitted model and query rows for each frozen file in format*/. Those files must never be rewritten."""

import numpy as np
import pandas as pd
import xarray as xr
from scipy import sparse
from sklearn.covariance import ShrunkCovariance
from sklearn.model_selection import KFold

from fastgd import MahalanobisDetector, PerPosition, RejectingClassifier, StepwiseSelector
from tests.samples import LDA, MDA, MQDF, QDA, RDA, RDACV, Distance, Fisher, append_columns

# No random generator, whose stream NumPy may change.
Y = np.arange(45) % 3
TABLE = np.sin(np.outer(np.arange(1, 46) ** 1.5, np.arange(1, 13))) + Y[:, None] * np.cos(np.arange(12))
X = append_columns(TABLE[:, :3], 1.0, TABLE[:, 0])
QUERIES = append_columns(0.9 * TABLE[:6, :3], 1.0, 0.9 * TABLE[:6, 0] + 0.1)
FRAME = pd.DataFrame(X, columns=["a", "b", "c", "$d$", "é"])

FORMAT_1 = {
    "qda": lambda: (QDA(cost=1 - np.eye(3), ddof=1).fit(X, np.array(["ash", "elm", "oak"])[Y]), QUERIES),
    "qda_wide": lambda: (QDA().fit(TABLE[:9], Y[:9]), TABLE[9:15]),
    "qda_known": lambda: (QDA.from_parameters(X[:3], np.eye(5) * [[[1]], [[2]], [[3]]]), QUERIES),
    "lda": lambda: (LDA(n_components=1, priors=(0.2, 0.3, 0.5)).fit(FRAME, Y.astype(object)), FRAME[:6]),
    "lda_auto_wide": lambda: (LDA(shrinkage="auto").fit(TABLE[:9], Y[:9]), TABLE[9:15]),
    "lda_estimator": lambda: (LDA(covariance_estimator=ShrunkCovariance(shrinkage=0.2)).fit(X, Y), QUERIES),
    "distance": lambda: (Distance(singular="pinv").fit(X, Y > 0), QUERIES),
    "fisher": lambda: (Fisher().fit(X, Y.astype(np.int8)), QUERIES),
    "rda": lambda: (RDA(0.5, 1.0, "diagonal").partial_fit(X, Y, classes=[0, 1, 2, 3]), QUERIES),
    "rda_cv": lambda: (RDACV((0.0, 1.0), (0.1, 0.5), cv=KFold(3)).fit(X, Y), QUERIES),
    "mqdf": lambda: (MQDF(2).fit(X, Y), QUERIES),
}

EPOCHS = TABLE.reshape(45, 4, 3)
INCOMPLETE_QUERIES = np.where(np.eye(6, 3) > 0, np.nan, QUERIES[:, :3])
FORMAT_2 = FORMAT_1 | {
    "lda_rank": lambda: (LDA(rank=1, priors={0: 0.2, 1: 0.3, 2: 0.5}).fit(X, Y), QUERIES),
    "qda_robust": lambda: (QDA(robust=True).fit(X[:, :3], Y), QUERIES[:, :3]),
    "qda_gaps": lambda: (QDA(missing="marginalize").fit(X[:, :3], Y), INCOMPLETE_QUERIES),
    "rda_student": lambda: (RDA(0.5, 0.1, df=4, temperature=2).fit(X, Y), QUERIES),
    "rda_wide": lambda: (RDA(0.5, 0.1).fit(TABLE[:9], Y[:9]), TABLE[9:15]),
    "mixture": lambda: (MDA(2, random_state=0).fit(X[:, :3], Y), QUERIES[:, :3]),
    "detector": lambda: (MahalanobisDetector(shrinkage=0.1).fit(X), QUERIES),
    "rejecting": lambda: (RejectingClassifier(LDA(), 0.2, unknown=-1, cv=3).fit(X, Y), 2 * QUERIES),
    "stepwise": lambda: (StepwiseSelector().fit(TABLE, Y), TABLE[:6]),
    "positions": lambda: (PerPosition(QDA(shrinkage="auto")).fit(EPOCHS, Y), 0.9 * EPOCHS[:6]),
    "searchlight": lambda: (PerPosition(LDA(), sparse.csr_array(np.tri(7, 12, 1))).fit(TABLE, Y), 0.9 * TABLE[:6]),
}
WITHOUT_STATISTICS = "qda", "lda", "mqdf", "mixture", "detector"  # these have a second file, NAME_bare.npz
FORMAT_2_SOLVED = {  # in format2_solved/, each with and without statistics
    "positions": FORMAT_2["positions"],
    "searchlight": FORMAT_2["searchlight"],
    "student": lambda: (PerPosition(RDA(1, 0.1, df=4)).partial_fit(EPOCHS, Y, classes=range(4)), 0.9 * EPOCHS[:6]),
    "patches": lambda: (PerPosition(MahalanobisDetector(0.3, reg_param=0.01)).fit(EPOCHS), 0.9 * EPOCHS[:6]),
}

IMBALANCED_LABELS = np.minimum(np.arange(30) // 2, 8)  # one class of 14 rows, and eight of two
WIDE_TABLE = np.sin(np.outer(np.arange(1, 37) ** 1.5, np.arange(1, 81) ** 0.5))
FORMAT_2_WIDE = {  # in format2_wide/
    "pieces": lambda: (QDA().fit(WIDE_TABLE[:30], IMBALANCED_LABELS), WIDE_TABLE[30:]),
    "scaled": lambda: (RDA(0.5, 0.3, "diagonal", df=4).fit(WIDE_TABLE[:30], IMBALANCED_LABELS), WIDE_TABLE[30:]),
}


def make_packed_raster():
    """Return TABLE's first columns as a (band, y, x) raster of scaled integers."""
    values = (TABLE[:, :3].T.reshape(3, 9, 5) * 1000 + 5000).round().astype(np.uint16)
    attributes = {"scale_factor": 0.001, "add_offset": -5.0}
    return xr.DataArray(values, {"band": [4, 3, 2]}, ("band", "y", "x"), attrs=attributes)


def make_rejecting_classifier():
    estimator = QDA(priors=[0.5, 0, 0.5], missing="marginalize")
    return RejectingClassifier(estimator, 0.1, -1, cv=2, per_class=True).fit(X[:, :3], Y)


FORMAT_3 = {  # in format3/, each with and without statistics
    "projected": lambda: (QDA().fit(3000 * X, Y), 3000 * QUERIES),
    "raster": lambda: (LDA().fit(make_packed_raster(), Y.reshape(9, 5)), make_packed_raster().sortby("band")[:, :1]),
    "calibrated": lambda: (MahalanobisDetector(0.2).fit(X), np.concatenate([X[:6], QUERIES])),
    "calibrated_patches": lambda: (PerPosition(MahalanobisDetector(0.3)).fit(EPOCHS), 0.9 * EPOCHS[:6]),
    "class_thresholds": lambda: (make_rejecting_classifier(), 1.5 * INCOMPLETE_QUERIES),
}


def make_nodata_rows():
    """Return rows with the sentinel -999, a linear dependency, and a one-hot variable with three rare categories."""
    values = 5000 * (TABLE[:, :2] + 4)
    rows = np.column_stack([values, values.sum(axis=1), np.eye(4)[np.minimum(np.arange(45), 3)]])
    rows[5, 0] = -999
    return rows


NODATA_ROWS = make_nodata_rows()
NODATA_QUERIES = np.vstack([NODATA_ROWS[3:7], NODATA_ROWS[7] + 100 * np.eye(7)[2]])
FORMAT_3_NODATA = {  # in format3_nodata/, each with and without statistics
    "nodata": lambda: (MahalanobisDetector(0.05).fit(NODATA_ROWS), NODATA_QUERIES),
    "nodata_patches": lambda: (
        PerPosition(MahalanobisDetector(0.05)).fit(NODATA_ROWS[:, :, None]),
        NODATA_QUERIES[:, :, None],
    ),
}
