"""The paper's predictor: dataset complexity, and regressors fitted to design points."""
