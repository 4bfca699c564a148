"""The scikit-learn classes. They validate arguments, store state and expose results, and contain no arithmetic.

The base classes, each derived from the one before:

    hyperparameters   constructor arguments, validated and converted to a configuration
    estimator         storage of the fitted state, which `state` defines
    classifier        `fit` and the methods of every classifier
    gaussian          the methods that need a density

`incremental` adds fitting from batches, and `prediction` evaluates the `queries` of a model on any input type.
`fastgd.registry` names the module of each public estimator.
"""
