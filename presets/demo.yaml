# The default parameters, which train on synthetic data.
data: {source: soda10m}
