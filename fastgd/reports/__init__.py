"""Statistical tables for fitted estimators: `report` and `separability`."""
