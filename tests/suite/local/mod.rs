//! The guard before a mock webhook, with the test in the apiserver's role.
