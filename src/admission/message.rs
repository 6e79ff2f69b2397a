//! How the apiserver words its errors about webhooks. Their text is all that names the entry.

const FAILED: &str = "failed calling webhook";
const DENIED: &str = "admission webhook";

pub fn is_failed_call(message: &str) -> bool {
    message.contains(FAILED)
}

/// A failed call or a denial.
pub fn is_about_a_webhook(message: &str) -> bool {
    is_failed_call(message) || message.contains(DENIED)
}

/// The entry that could not be called.
pub fn failed_entry(message: &str) -> Option<&str> {
    Some(message.split_once(&format!("{FAILED} \""))?.1.split_once('"')?.0)
}

/// Why this entry could not be called.
pub fn failure_of<'a>(message: &'a str, entry: &str) -> Option<&'a str> {
    Some(message.split_once(&format!("{FAILED} \"{entry}\""))?.1.trim_start_matches([':', ' ']))
}

pub fn is_denial_by(message: &str, entry: &str) -> bool {
    message.contains(&format!("{DENIED} \"{entry}\""))
}

/// The entry that denied, and its text.
pub fn denial(message: &str) -> Option<(&str, &str)> {
    let (_, rest) = message.split_once(&format!("{DENIED} \""))?;
    let (entry, text) = rest.split_once("\" denied the request")?;
    Some((entry, text.trim_start_matches([':', ' '])))
}

/// The ValidatingAdmissionPolicy that denied.
pub fn denying_policy(message: &str) -> Option<&str> {
    let (policy, rest) = message.split_once("ValidatingAdmissionPolicy '")?.1.split_once('\'')?;
    rest.contains("denied request").then_some(policy)
}

/// The apiserver's own limit on a write, which names no webhook.
pub fn is_timeout(message: &str) -> bool {
    message.contains("request did not complete within")
}
