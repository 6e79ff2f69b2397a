//! What every command returns.

/// Whether the command's answer is yes, or the error that kept it from answering.
pub type CommandResult = Result<bool, Box<dyn std::error::Error>>;
