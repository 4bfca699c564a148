"""Test accuracy and log loss of every model on the public data, and detection of an unseen digit."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
from sklearn import discriminant_analysis
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import fastgd
from benchmarks import datasets
from benchmarks.timing import format_markdown_table

RECOMMENDED_MODELS = {
    "Auto": fastgd.AutoDiscriminantAnalysis(),
    "RDA-CV": fastgd.RegularizedDiscriminantAnalysisCV(),
    "Mixture": fastgd.MixtureDiscriminantAnalysis(),
    "QDA": fastgd.QuadraticDiscriminantAnalysis(),
    "LDA": fastgd.LinearDiscriminantAnalysis(),
    "MQDF": fastgd.ModifiedQuadraticDiscriminant(),
    "Logistic regression": make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000)),
}
CLASSICAL_MODELS = {
    "Mahalanobis": fastgd.MahalanobisClassifier(),
    "Fisher": fastgd.FisherDiscriminant(),
    "scikit-learn QDA": discriminant_analysis.QuadraticDiscriminantAnalysis(),
    "scikit-learn LDA": discriminant_analysis.LinearDiscriminantAnalysis(),
}
TABLES = ("recommended", "classical", "novelty")


def evaluate_model(model: Any, split: datasets.Split) -> str:
    """Return "accuracy / log loss" on the test set, or only the accuracy for a model without probabilities."""
    try:
        model = clone(model).fit(split.X, split.y)
    except np.linalg.LinAlgError:
        return "raises"
    accuracy = f"{model.score(split.X_test, split.y_test):.3f}"
    if not hasattr(model, "predict_proba"):
        return accuracy
    return f"{accuracy} / {log_loss(split.y_test, model.predict_proba(split.X_test), labels=model.classes_):.2f}"


def print_scores(models: dict[str, Any], data_directory: Path, names: list[str]) -> None:
    """Print the table of `models` on the data sets `names` row by row, because it takes minutes."""
    print(format_markdown_table(["Data", *models], []))
    for name in names:
        cells = [evaluate_model(model, datasets.load_dataset(data_directory, name)) for model in models.values()]
        print("|", " | ".join([name, *cells]), "|", flush=True)
    print()


def measure_novelty_detection(split: datasets.Split, name: str) -> list[str]:
    """Return a table row with the AUROC of three novelty scores, averaged over the held-out digit."""
    auroc_values = []
    for digit in range(10):
        known_mask = split.y != digit
        model = clone(RECOMMENDED_MODELS[name]).fit(split.X[known_mask], split.y[known_mask])
        scores = [
            -model.predict_log_proba(split.X_test).max(axis=1),
            model.nearest_distance(split.X_test),
            model.relative_distance(split.X_test),
        ]
        auroc_values.append([roc_auc_score(split.y_test == digit, score) for score in scores])
    return [name, *(f"{auroc:.3f}" for auroc in np.mean(auroc_values, axis=0))]


def main() -> None:
    parser = datasets.build_parser(__doc__)
    parser.add_argument("--sets", nargs="+", choices=datasets.NAMES, default=datasets.NAMES)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=TABLES)
    options = parser.parse_args()
    warnings.filterwarnings("ignore", module="sklearn")
    warnings.filterwarnings("ignore", category=fastgd.RepairWarning)
    for table, models in (("recommended", RECOMMENDED_MODELS), ("classical", CLASSICAL_MODELS)):
        if table in options.tables:
            print_scores(models, options.data, options.sets)
    if "novelty" in options.tables:
        digit_datasets = [name for name in options.sets if name in ("optdigits", "mnist")]
        rows = [
            [name, *measure_novelty_detection(datasets.load_dataset(options.data, name), model)]
            for name in digit_datasets
            for model in ("QDA", "LDA", "MQDF")
        ]
        print(
            format_markdown_table(
                ["Data", "Model", "Largest posterior", "`nearest_distance`", "`relative_distance`"], rows
            )
        )


if __name__ == "__main__":
    main()
