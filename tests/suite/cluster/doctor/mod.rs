//! `doctor` against planted faults.
