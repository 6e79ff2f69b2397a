//! What every command returns.

/// Whether the answer is yes, or why there is none.
pub type CommandResult = Result<bool, Box<dyn std::error::Error>>;
