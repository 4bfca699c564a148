"""A saved semi-supervised model. The files in format3_semi_supervised are never written again."""

import json
from pathlib import Path

from numpy.testing import assert_allclose

import fastgd

FROZEN_DIRECTORY = Path(__file__).parent / "format3_semi_supervised"


def test_frozen_file_keeps_predictions_and_attributes():
    expected = json.loads((FROZEN_DIRECTORY / "outputs.json").read_text())
    model = fastgd.load(FROZEN_DIRECTORY / "model.npz")
    assert_allclose(model.predict_proba(expected["queries"]), expected["predict_proba"], rtol=1e-9)
    assert model.transduction_.tolist() == expected["transduction_"]
    assert model.n_iter_ == expected["n_iter_"]
