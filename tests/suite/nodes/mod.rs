//! The incidents, on real kubelets. `make e2e` runs these.
