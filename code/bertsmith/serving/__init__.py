"""Using a trained model: the predictor, files of predictions, and the HTTP endpoint."""
