//! The chart, the alerts and the dashboard.
